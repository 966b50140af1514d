"""Store, list and delete corpora."""

from collections.abc import Iterable

from phi_api.context import AppContext
from phi_api.pagination import PageRequest, paginate
from phi_common.resources import CorpusSummary, Page
from phi_core.data.corpus.stored import Source
from phi_core.schemas.corpora import CorpusInfo
from phi_store.repositories import corpora
from phi_store.repositories.tokens import User


def add_corpus(context: AppContext, user: User, sources: Iterable[Source]) -> CorpusInfo:
    """Store `sources` as a corpus of `user`, unless a corpus with the same content exists."""
    return corpora.add_corpus(context.database, context.artifacts, user.name, sources)


def list_corpora(context: AppContext, page_request: PageRequest) -> Page[CorpusSummary]:
    """Return a page of corpora, newest first. The cursor is a row offset."""
    offset = page_request.position
    with context.database.read() as session:
        summaries = corpora.list_corpora(session, offset, page_request.fetch_limit)
    return paginate(enumerate(summaries, start=offset), page_request)


def get_corpus(context: AppContext, corpus_id: str) -> CorpusInfo:
    """Return a corpus's metadata, or raise `NotFoundError`."""
    with context.database.read() as session:
        return CorpusInfo.model_validate(corpora.get_corpus(session, corpus_id).info)


def delete_corpus(context: AppContext, user: User, corpus_id: str) -> None:
    """Delete a corpus's row and file.

    Raises:
        NotFoundError: No corpus has `corpus_id`.
        ForbiddenError: `user` is neither the corpus's owner nor an admin.
        ConflictError: A sweep uses the corpus.
    """
    context.artifacts.check_available()  # An outage must not prolong the transaction.
    with context.database.write() as session:
        corpus = corpora.get_corpus(session, corpus_id, lock=True)
        user.check_ownership(corpus.owner)
        corpora.delete_corpus(session, context.artifacts, corpus)
