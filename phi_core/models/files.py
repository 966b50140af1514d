"""Find a model's files, on the Hugging Face Hub or in a directory, and pin them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from phi_core.errors import InputError
from phi_core.models.hashing import (
    HASH_LENGTH,
    FileVersion,
    combine_digests,
    matches_hash,
    read_file_version,
)
from phi_core.models.hub import download_snapshot, list_weight_digests
from phi_core.models.names import find_model_directory

_NON_WEIGHT_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_PATTERNS = ["*.safetensors"]
_METADATA_PATTERNS = [
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "dict.txt",
    "emoji.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
    "*.model",
    "*.tiktoken",
]
"""The files in which transformers and PEFT store a configuration, tokenizer or processor."""
_ADAPTER_HASH_LENGTH = HASH_LENGTH // 2


def _read_json_object(path: Path, model_name: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"The {path.name} of {model_name} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"The {path.name} of {model_name} is not a JSON object.")
    return content


@dataclass(frozen=True)
class ModelFiles:
    """A directory with a model's configuration and tokenizer.

    Weights are downloaded, and files hashed, on first use. `check_unmodified` tells whether those
    hashes still describe the files.
    """

    name: str
    directory: Path
    commit: str | None
    """The commit on the Hub, or None for a local directory."""
    base: "ModelFiles | None" = None
    """The model that this one, a PEFT adapter, modifies."""

    @property
    def revision(self) -> str:
        """The commit, or a hash of a local model's configuration, tokenizer and weights."""
        return self.commit or combine_digests(version.digest for version in self._versions.values())

    @property
    def weight_paths(self) -> list[Path]:
        """The safetensors files to load. Raises InputError if there are none."""
        paths = [path for path in self._versions if path.suffix == ".safetensors"]
        if not paths:
            expected = "adapter_model" if self.base else "model"
            raise InputError(
                f"{self.name} has no {expected}.safetensors, single or sharded. Pickled weights "
                "can run code, so they are not loaded: convert them with save_pretrained."
            )
        return paths

    def compute_fingerprint(self) -> str:
        """Hash the weights. For an adapter, the second half is the hash of its base."""
        weight_hash = combine_digests(self._get_weight_digests())
        if self.base is None:
            return weight_hash
        base_hash = self.base.compute_fingerprint()
        return weight_hash[:_ADAPTER_HASH_LENGTH] + base_hash[:_ADAPTER_HASH_LENGTH]

    def matches_fingerprint(self, fingerprint: str) -> bool:
        """Return whether a stored `fingerprint` identifies these weights.

        Version 0.1.0 also hashed the safetensors files that are not loaded.
        """
        if fingerprint == self.compute_fingerprint():
            return True
        if len(fingerprint) != HASH_LENGTH:
            return False
        if self.base is None:
            return self._matches_weight_hash(fingerprint)
        adapter_matches = self.compute_fingerprint().startswith(fingerprint[:_ADAPTER_HASH_LENGTH])
        base_hash = fingerprint[_ADAPTER_HASH_LENGTH:]
        return adapter_matches and self.base._matches_weight_hash(base_hash)

    def matches_revision(self, revision: str) -> bool:
        """Return whether a stored `revision` identifies these files.

        Version 0.1.0 also hashed unrelated files in a local directory.
        """
        if revision == self.revision:
            return True
        if self.commit or len(revision) != HASH_LENGTH:
            return False
        digests = [version.digest for version in self._versions.values()]
        return matches_hash(
            revision, digests, self._hash_unused_files(_NON_WEIGHT_PATTERNS + _WEIGHT_PATTERNS)
        )

    def check_unmodified(self) -> None:
        """Raise InputError if a file of the model or its base has changed since it was hashed."""
        changed_versions = self._versions.items() ^ self._read_versions().items()
        if modified := sorted({path.name for path, _ in changed_versions}):
            raise InputError(
                f"Files of {self.name} were modified while it was loading: {', '.join(modified)}. "
                "Retry when they are completely written."
            )
        if self.base:
            self.base.check_unmodified()

    @cached_property
    def _versions(self) -> dict[Path, FileVersion]:
        if self.commit:
            download_snapshot(self.name, self.commit, _WEIGHT_PATTERNS)
        return self._read_versions()

    def _read_versions(self) -> dict[Path, FileVersion]:
        try:
            paths = [*self._find_files(_METADATA_PATTERNS), *self._find_checkpoint_files()]
            return {path: read_file_version(path) for path in paths}
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise InputError(f"A file of {self.name} cannot be read: {error}") from error

    def _find_files(self, patterns: Sequence[str]) -> list[Path]:
        return [
            path for pattern in patterns for path in self.directory.glob(pattern) if path.is_file()
        ]

    def _find_checkpoint_files(self) -> list[Path]:
        """Return the weight file, or the index and its shards, in transformers' precedence."""
        if self.base:
            return self._find_files(["adapter_model.safetensors"])
        config = _read_json_object(self.directory / "config.json", self.name)
        if explicit_name := config.get("transformers_weights"):
            paths = [self._resolve_weight_name(explicit_name, ".safetensors.index.json")]
        else:
            paths = self._find_files(["model.safetensors", "model.safetensors.index.json"])[:1]
        if not paths or paths[0].suffix == ".safetensors":
            return paths
        weight_map = _read_json_object(paths[0], self.name).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"The {paths[0].name} of {self.name} has no weight_map object.")
        shard_names = sorted(set(map(str, weight_map.values())))
        return [*paths, *map(self._resolve_weight_name, shard_names)]

    def _resolve_weight_name(self, file_name: str, *other_suffixes: str) -> Path:
        path = Path(os.path.normpath(self.directory / str(file_name)))
        has_valid_suffix = path.name.endswith((".safetensors", *other_suffixes))
        if not has_valid_suffix or not path.is_relative_to(self.directory):
            raise InputError(
                f"{self.name} names the weight file {file_name!r}; expected a safetensors file "
                "inside the model's directory."
            )
        return path

    def _get_weight_digests(self) -> list[str]:
        return [self._versions[path].digest for path in self.weight_paths]

    def _hash_unused_files(self, patterns: Sequence[str]) -> list[str]:
        """Return the digests of readable matches that are not part of the model, oldest first."""
        dated_digests = []
        for path in set(self._find_files(patterns)) - self._versions.keys():
            with suppress(OSError):
                dated_digests.append((path.stat().st_mtime_ns, read_file_version(path).digest))
        return [digest for _, digest in sorted(dated_digests)]

    def _matches_weight_hash(self, expected: str) -> bool:
        digests = self._get_weight_digests()
        if combine_digests(digests).startswith(expected):
            return True
        if matches_hash(expected, digests, self._hash_unused_files(_WEIGHT_PATTERNS)):
            return True
        # The hash may include a file of this commit that is not in this machine's cache.
        listed_digests = list_weight_digests(self.name, self.commit) if self.commit else set()
        return matches_hash(expected, digests, sorted(listed_digests - set(digests)))


def locate_model(
    name: str,
    revision: str | None,
    allowed_directories: Sequence[Path] | None,
    *,
    allow_adapter: bool = True,
    base_revision: str | None = None,
) -> ModelFiles:
    """Find the model `name`, downloading no weights.

    Args:
        name: A name on the Hub, or a directory.
        revision: A branch, tag or commit on the Hub, or a directory's hash. None takes the latest.
        allowed_directories: The directories that may contain local models. None allows any.
        allow_adapter: Whether `name` may be a PEFT adapter.
        base_revision: The revision of an adapter's base model. None takes the adapter's setting.

    Raises:
        InputError: There is no such model or revision.
        HubUnavailableError: The Hub request failed, and the files are not cached.
    """
    directory, commit = find_model_directory(name, allowed_directories), None
    if directory is None:
        directory = download_snapshot(name, revision, _NON_WEIGHT_PATTERNS)
        commit = directory.name
    base, adapter_config_path = None, directory / "adapter_config.json"
    if adapter_config_path.exists():
        config = _read_json_object(adapter_config_path, name)
        if not allow_adapter or not config.get("base_model_name_or_path"):
            raise InputError(
                f"The adapter {name} cannot be loaded: an adapter must set "
                "base_model_name_or_path, and that base model must not be an adapter."
            )
        base_revision = base_revision or config.get("revision")
        base = locate_model(
            config["base_model_name_or_path"],
            base_revision,
            allowed_directories,
            allow_adapter=False,
        )
    elif not (directory / "config.json").exists():
        raise InputError(f"{name} has no config.json, so it is not a transformers model.")
    files = ModelFiles(name, directory, commit, base)
    if commit is None and revision is not None and not files.matches_revision(revision):
        raise InputError(
            f"The files in {name} are not those of revision {revision}; their revision is "
            f"{files.revision}. Restore the files, or run a new sweep."
        )
    return files
