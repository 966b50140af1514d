"""Upload, list, read and delete corpora."""

from typing import Any, BinaryIO

from fastapi import APIRouter, Request
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartParser

from phi_api.dependencies import AppContextDep, CurrentUser, Cursor, Limit, PathId
from phi_api.pagination import PageRequest
from phi_api.services import corpora
from phi_common.resources import CorpusSummary, Page
from phi_core.data.corpus.readers import read_sources
from phi_core.data.corpus.records import ReadOptions
from phi_core.errors import InputError, format_validation_errors
from phi_core.schemas.corpora import CorpusInfo
from phi_core.schemas.fields import Label, Spec

router = APIRouter(prefix="/corpora", tags=["corpora"])

MAX_UPLOAD_FILES = 1000
MAX_UPLOAD_FIELDS = MAX_UPLOAD_FILES + 2  # A `weight` for each file, `text_column` and `encoding`.
MultiPartParser.spool_max_size = 2**16  # Bounds the total memory of many small files.


class UploadOptions(Spec):
    text_column: Label | None = None
    """The column that contains the text, if it is not named `text` or `messages`."""
    encoding: Label | None = None
    """The encoding of the text files, if it is not UTF-8."""
    weight: list[float] = []
    """Each `file`'s fraction of the tokens, in order. Default: proportional to its size."""


def _build_upload_openapi() -> dict[str, Any]:
    """Describe the upload form, which the route parses itself to limit the number of parts."""
    schema = UploadOptions.model_json_schema()
    file_schema = {"type": "array", "minItems": 1, "items": {"type": "string", "format": "binary"}}
    schema["properties"] = {"file": file_schema} | schema["properties"]
    schema["required"] = ["file"]
    content = {"multipart/form-data": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


def _get_uploaded_files(form: FormData) -> list[tuple[str, BinaryIO]]:
    """Return the name and the stream of each `file` part."""
    parts = form.getlist("file")
    uploads = [part for part in parts if isinstance(part, UploadFile)]
    if not uploads or len(uploads) < len(parts):
        raise InputError(
            "Send each file as a multipart part called `file`, with a file name; "
            f"got {len(parts)} `file` parts, {len(uploads)} of them with a file name."
        )
    return [(upload.filename or "file", upload.file) for upload in uploads]


def _parse_upload_options(form: FormData) -> UploadOptions:
    fields = {name: value for name, value in form.items() if name != "file" and value != ""}
    try:
        return UploadOptions.model_validate(fields | {"weight": form.getlist("weight")})
    except ValidationError as error:
        raise InputError(format_validation_errors(error.errors())) from error


@router.post("", status_code=201, openapi_extra=_build_upload_openapi())
async def upload_corpus(context: AppContextDep, user: CurrentUser, request: Request) -> CorpusInfo:
    """Store text, JSON Lines, JSON, CSV, TSV or Parquet files: uncompressed, gzipped or zipped."""
    async with request.form(max_files=MAX_UPLOAD_FILES, max_fields=MAX_UPLOAD_FIELDS) as form:
        files = _get_uploaded_files(form)
        options = _parse_upload_options(form)
        read_options = ReadOptions(
            options.text_column, options.encoding, context.settings.max_corpus_chars
        )
        sources = read_sources(files, read_options, options.weight)
        return await run_in_threadpool(corpora.add_corpus, context, user, sources)


@router.get("")
def list_corpora(
    context: AppContextDep, cursor: Cursor = None, limit: Limit = 50
) -> Page[CorpusSummary]:
    """List corpora, newest first."""
    return corpora.list_corpora(context, PageRequest(cursor, limit))


@router.get("/{corpus_id}")
def get_corpus(context: AppContextDep, corpus_id: PathId) -> CorpusInfo:
    return corpora.get_corpus(context, corpus_id)


@router.delete("/{corpus_id}", status_code=204)
def delete_corpus(context: AppContextDep, user: CurrentUser, corpus_id: PathId) -> None:
    """Delete a corpus that no sweep uses."""
    corpora.delete_corpus(context, user, corpus_id)
