"""Parse an uploaded file into the `texts` of a job."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile

from phi_api.dependencies import AppContextDep
from phi_core.data.corpus.readers import collect_texts, read_stream_texts
from phi_core.data.corpus.records import ReadOptions
from phi_core.schemas.corpora import TextFile
from phi_core.schemas.fields import Label

router = APIRouter(tags=["corpora"])

OptionalFormLabel = Annotated[Label | None, Form()]


@router.post("/texts", response_model=TextFile)
def read_text_file(
    context: AppContextDep,
    file: UploadFile,
    text_column: OptionalFormLabel = None,
    encoding: OptionalFormLabel = None,
) -> Response:
    """Convert a file in any corpus format to the `texts` of a job. Nothing is stored."""
    filename = file.filename or "file"
    read_options = ReadOptions(text_column, encoding, context.settings.max_request_bytes)
    read_texts = partial(read_stream_texts, filename, file.file, read_options)
    text_file = collect_texts(filename, read_texts)
    return Response(text_file.model_dump_json(exclude_unset=True), media_type="application/json")
