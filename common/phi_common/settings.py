"""Settings of the service, from PHISWEEP_* environment variables."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="PHISWEEP_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    home: Path = Field(default_factory=lambda: Path.home() / ".phisweep")
    """The directory of the owner's token, and of the database, broker and artifacts by default."""
    database_url: str = Field("", repr=False)
    """A PostgreSQL or SQLite URL."""
    broker_url: str = Field("", repr=False)
    """A Redis URL."""
    artifact_url: str = Field("", repr=False)
    """A directory that all workers share, or an fsspec URL such as s3://bucket/prefix."""
    model_dirs: Annotated[list[Path], NoDecode] = []
    """Directories from which local models may be loaded, separated as in PATH."""
    max_upload_bytes: int = Field(2 * 2**30, gt=0)
    """Maximum size of one corpus upload."""
    max_corpus_chars: int = Field(4 * 2**30, gt=0)
    """Maximum number of characters in one corpus, after decompression."""
    max_request_bytes: int = Field(32 * 2**20, gt=0)
    """Maximum size of a request body other than a corpus upload."""
    max_queued_jobs: int = Field(1000, gt=0)
    """Maximum number of unfinished jobs."""
    cache_bytes: int | None = Field(None, ge=0)
    """Size of a worker's activation cache on its device. None derives it from the free memory."""
    max_group_size: int | None = Field(None, ge=1)
    """Maximum number of layers trained together. None means 1 on a CPU, all that fit on a GPU."""
    idle_timeout_seconds: float = Field(300, ge=1)
    """A training process is killed after this long without progress, I/O or CPU use."""
    progress_timeout_seconds: float = Field(3600, ge=1)
    """A training process is killed after this long without progress or I/O, even if it uses CPU."""
    lease_seconds: float = Field(60, ge=1)
    """A worker's lease on a task expires this long after its last renewal."""
    max_attempts: int = Field(5, ge=1)
    """Number of failed attempts, including crashes and expired leases, at which a task fails."""
    checkpoint_seconds: float = Field(60, ge=0)
    """Minimum interval between checkpoints. Training also saves one when it is stopped."""

    @field_validator("model_dirs", mode="before")
    @classmethod
    def _parse_model_dirs(cls, value: Any) -> Any:
        """Accept a JSON array, or a list separated as in PATH, from the environment."""
        if not isinstance(value, str):
            return value
        if value.startswith("["):
            return from_json(value)
        return [directory for directory in value.split(os.pathsep) if directory]

    @model_validator(mode="after")
    def _resolve_paths_and_default_urls(self) -> Self:
        self.home = self.home.expanduser().absolute()
        self.model_dirs = [directory.expanduser().absolute() for directory in self.model_dirs]
        self.database_url = self.database_url or f"sqlite:///{self.home / 'phisweep.sqlite'}"
        self.broker_url = self.broker_url or f"sqla+sqlite:///{self.home / 'broker.sqlite'}"
        self.artifact_url = self.artifact_url or str(self.home / "artifacts")
        return self
