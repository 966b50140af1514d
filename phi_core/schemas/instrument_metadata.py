"""The file names and the JSON metadata of a stored instrument."""

import json
from typing import Self

from phi_core.errors import InputError
from phi_core.schemas.provenance import Provenance
from phi_core.schemas.records import Record
from phi_core.schemas.sweep_results import LayerResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.schemas.training_config import TrainingConfig

FORMAT_VERSION = 3
METADATA_FILE = "instrument.json"
WEIGHTS_FILE = "layer.safetensors"


class InstrumentMetadata(Record):
    """The content of `instrument.json`."""

    format_version: int = FORMAT_VERSION
    spec: SweepSpec
    provenance: Provenance
    shape: dict[str, int]
    """The keyword arguments of the layer's constructor."""
    training: TrainingConfig | None = None
    """The recipe's hyperparameters. Formats 1 and 2 do not record them."""
    result: LayerResult

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Parse the bytes of `instrument.json`. Raises `InputError` if invalid or too new."""
        try:
            fields = json.loads(content)
            format_version = fields["format_version"]
            if format_version <= FORMAT_VERSION:
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{METADATA_FILE} does not describe an instrument: {error}") from error
        raise InputError(
            f"The instrument has format {format_version}, and this version of phisweep reads "
            f"formats up to {FORMAT_VERSION}. Upgrade phisweep."
        )
