"""List the bands of all swept models."""

from phi_api.context import AppContext
from phi_api.json_splicing import splice_json_array
from phi_api.pagination import PageRequest, paginate
from phi_common.resources import ModelBands, Page
from phi_core.schemas.choices import RecipeName
from phi_store.repositories import bands


def list_bands_as_json(
    context: AppContext,
    page_request: PageRequest,
    *,
    search_text: str,
    recipe: RecipeName | None,
    usable: bool | None,
) -> bytes:
    """Return the JSON of a `Page[ModelBands]`, ordered by model name.

    Args:
        context: Provides the database.
        page_request: Its cursor is a row offset.
        search_text: A case-insensitive substring of the model name or the corpus label.
        recipe: If set, only rows of this recipe are listed.
        usable: If set, only rows with (True) or without (False) a usable layer are listed.
    """
    offset = page_request.position
    with context.database.read() as session:
        json_rows = bands.list_bands(
            session, offset, page_request.fetch_limit, search_text, recipe, usable
        )
    page = paginate(enumerate(json_rows, start=offset), page_request)
    envelope = Page[ModelBands](items=[], next=page.next)
    batches = ([json_row.encode()] for json_row in page.items)
    return b"".join(splice_json_array(envelope, "items", batches))
