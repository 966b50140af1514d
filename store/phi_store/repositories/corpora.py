"""Uploaded corpora: a database row and a Parquet file for each."""

import tempfile
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from phi_common.resources import CorpusSummary
from phi_core.data.corpus.stored import Source, write_corpus
from phi_core.schemas.corpora import CorpusInfo
from phi_store.artifacts import ArtifactStore, get_corpus_path
from phi_store.db.engine import Database, get_database_time, insert_if_absent
from phi_store.db.tables import Job, StoredCorpus
from phi_store.errors import ConflictError, NotFoundError

MAX_UPLOAD_ATTEMPTS = 3


def _insert_row(database: Database, artifacts: ArtifactStore, owner: str, info: CorpusInfo) -> bool:
    """Commit the corpus's row. Returns False if a concurrent deletion has removed its file."""
    with database.write() as session, session.begin_nested() as savepoint:
        # This waits for a deletion in progress, which removes the file before it commits.
        insert_if_absent(
            session,
            StoredCorpus,
            id=info.id,
            owner=owner,
            label=info.label,
            documents=info.documents,
            info=info.model_dump(mode="json"),
            created_at=get_database_time(session),
        )
        has_file = get_corpus_path(info.id) in artifacts
        if not has_file:
            savepoint.rollback()
    return has_file


def add_corpus(
    database: Database, artifacts: ArtifactStore, owner: str, sources: Iterable[Source]
) -> CorpusInfo:
    """Store the documents of `sources` as a corpus, unless one with the same content exists.

    Raises `ConflictError` if a concurrent deletion interrupts all `MAX_UPLOAD_ATTEMPTS` attempts.
    """
    with tempfile.TemporaryFile() as parquet_file:
        info = write_corpus(sources, parquet_file)
        for _ in range(MAX_UPLOAD_ATTEMPTS):
            if get_corpus_path(info.id) not in artifacts:
                parquet_file.seek(0)
                artifacts.write_stream(get_corpus_path(info.id), parquet_file)
            if _insert_row(database, artifacts, owner, info):
                return info
    raise ConflictError(f"Corpus {info.id} was deleted during its upload. Upload it again.")


def get_corpus(session: Session, corpus_id: str, *, lock: bool = False) -> StoredCorpus:
    """Return the corpus, with its row locked if `lock`. Raises `NotFoundError` if it is absent."""
    corpus = session.get(StoredCorpus, corpus_id, with_for_update=lock or None)
    if corpus is None:
        raise NotFoundError(f"There is no corpus with the id {corpus_id}. Upload it first.")
    return corpus


def list_corpora(session: Session, offset: int, limit: int) -> list[CorpusSummary]:
    """Return one page of corpora, newest first."""
    query = select(StoredCorpus).order_by(StoredCorpus.created_at.desc(), StoredCorpus.id)
    rows = session.scalars(query.offset(offset).limit(limit))
    return [CorpusSummary.model_validate(row, from_attributes=True) for row in rows]


def delete_corpus(session: Session, artifacts: ArtifactStore, corpus: StoredCorpus) -> None:
    """Delete the locked row and the file. Raises `ConflictError` if a sweep uses the corpus.

    The file is removed before the commit, so that a later upload's file is never removed.
    """
    if sweep_id := session.scalar(select(Job.id).where(Job.corpus_id == corpus.id).limit(1)):
        raise ConflictError(f"Sweep {sweep_id} uses corpus {corpus.id}. Delete the sweep first.")
    session.delete(corpus)
    session.flush()
    artifacts.remove(get_corpus_path(corpus.id))
