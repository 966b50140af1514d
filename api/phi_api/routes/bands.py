"""List the bands of all swept models."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from phi_api.dependencies import AppContextDep, Cursor, Limit
from phi_api.pagination import PageRequest
from phi_api.services import bands
from phi_common.resources import ModelBands, Page
from phi_core.schemas.choices import RecipeName

router = APIRouter(tags=["bands"])

SearchText = Annotated[
    str,
    Query(
        alias="q",
        max_length=200,
        pattern=r"^[^\x00]*$",
        description="A substring of a model or corpus name.",
    ),
]


@router.get("/bands", response_model=Page[ModelBands])
def list_bands(
    context: AppContextDep,
    cursor: Cursor = None,
    limit: Limit = 100,
    search_text: SearchText = "",
    recipe: RecipeName | None = None,
    usable: bool | None = None,
) -> Response:
    """List one row for each swept combination of model and settings, ordered by model name."""
    page_json = bands.list_bands_as_json(
        context, PageRequest(cursor, limit), search_text=search_text, recipe=recipe, usable=usable
    )
    return Response(page_json, media_type="application/json")
