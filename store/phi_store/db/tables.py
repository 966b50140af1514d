"""The schema. Times are seconds since the epoch, read from the database's clock."""

from typing import Any, ClassVar

from sqlalchemy import JSON, Double, ForeignKey, Index, MetaData, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from phi_core.schemas.records import Status

ACTIVE_STATUSES: tuple[Status, ...] = ("queued", "running")
Json = dict[str, Any]


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        Json: JSON(none_as_null=True),
        float: Double,
        str: Text,
        Status: Text,
    }


class Job(Base):
    """A submitted request. Its status and progress are derived from its tasks."""

    __tablename__ = "jobs"
    __table_args__ = (UniqueConstraint("owner", "idempotency_key"), Index(None, "kind", "number"))

    number: Mapped[int] = mapped_column(primary_key=True)
    """Increases in submission order. It is the pagination cursor."""
    id: Mapped[str] = mapped_column(unique=True)
    kind: Mapped[str]
    owner: Mapped[str]
    idempotency_key: Mapped[str | None]
    request_hash: Mapped[str]
    spec: Mapped[Json]
    """The request. Read it with `json_columns.get_payload`."""
    status: Mapped[Status] = mapped_column(index=True)
    progress: Mapped[float] = mapped_column(default=0.0)
    error: Mapped[str | None]
    summary: Mapped[Json] = mapped_column(default=dict)
    """The results that a job list includes, updated whenever a task ends."""
    corpus_id: Mapped[str | None] = mapped_column(ForeignKey("corpora.id"), index=True)
    parent_id: Mapped[str | None] = mapped_column(index=True)
    """The sweep whose instrument this job uses."""
    prepared_key: Mapped[str | None] = mapped_column(index=True)
    """Identifies the sweep's prepared data in the artifact store."""
    band_key: Mapped[str | None] = mapped_column(index=True)
    """Identifies the `Band` that pools the sweep's verdicts."""
    created_at: Mapped[float]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    tasks: Mapped[list["Task"]] = relationship(
        back_populates="job", cascade="all, delete-orphan", order_by="Task.id"
    )


class Task(Base):
    """The unit of work that a worker leases: a job's first task, or one layer of a sweep."""

    __tablename__ = "tasks"
    __table_args__ = (UniqueConstraint("job_id", "name"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    name: Mapped[str]
    layer: Mapped[int | None]
    status: Mapped[Status] = mapped_column(default="queued", index=True)
    attempt: Mapped[int] = mapped_column(default=0)
    """The fencing token: every claim increments it, and only the current attempt may write."""
    failures: Mapped[int] = mapped_column(default=0)
    not_before: Mapped[float] = mapped_column(default=0.0)
    """The earliest time at which the queued task may be claimed."""
    worker: Mapped[str | None]
    renewed_at: Mapped[float | None] = mapped_column(index=True)
    lease_until: Mapped[float | None]
    """The lease's expiry time. With `worker`, it identifies the task's group."""
    seconds: Mapped[float] = mapped_column(default=0.0)
    """Worker time used by all attempts. A group's time is divided equally among its tasks."""
    progress: Mapped[float] = mapped_column(default=0.0)
    result: Mapped[Json | None]
    error: Mapped[str | None]

    job: Mapped[Job] = relationship(back_populates="tasks")


class Band(Base):
    """A materialized view of the verdicts of all sweeps with the same `Job.band_key`."""

    __tablename__ = "bands"

    key: Mapped[str] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(index=True)
    search: Mapped[str]
    """The model name and corpus label in lower case, for substring search."""
    recipe: Mapped[str]
    usable: Mapped[bool]
    """Whether any layer is usable."""
    view: Mapped[Json]
    """A serialized `ModelBands`."""


class StoredCorpus(Base):
    __tablename__ = "corpora"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    label: Mapped[str]
    documents: Mapped[int]
    info: Mapped[Json] = mapped_column(deferred=True)
    """A serialized `CorpusInfo`."""
    created_at: Mapped[float]


class Worker(Base):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    device: Mapped[str]
    memory_gb: Mapped[float]
    alive_until: Mapped[float]
    """The time at which the last heartbeat expires."""


class Token(Base):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    hash: Mapped[str] = mapped_column(unique=True)
    admin: Mapped[bool]
    revoked: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[float]
