"""The choices and default values that the specs and the command's options share.

This module imports only `typing`, so that `phisweep --help` does not load pydantic.
"""

from typing import Final, Literal

Precision = Literal["fp32", "bf16"]
RequestedPrecision = Literal["auto", Precision]
DEFAULT_PRECISION: Final = "auto"
DEFAULT_SEED: Final = 0

# Sweeps.
Budget = Literal["quick", "standard", "thorough"]
RecipeName = Literal["fast", "paper"]
DEFAULT_BUDGET: Final = "standard"
DEFAULT_RECIPE: Final = "fast"
DEFAULT_KL_WEIGHT: Final = 1.0
DEFAULT_CONTEXT: Final = 256

# Scorings.
DEFAULT_INCLUDE_TOKENS: Final = True

# Studies.
Architecture = Literal["transformer", "lstm"]
PresetName = Literal["cpu", "paper"]
DEFAULT_ARCHITECTURE: Final = "transformer"
DEFAULT_PRESET: Final = "cpu"
DEFAULT_COMPLEXITY_AUTOMATA: Final = 200
DEFAULT_DIFFICULTY_LABEL: Final = "level"
DEFAULT_SELECTION_MAX_TOKENS: Final = 256

# Probes.
ProbeBudget = Literal[Budget, "original"]
DEFAULT_PROBE_DEPTHS: Final = (1, 2)
DEFAULT_PROBE_LABEL: Final = "label"
DEFAULT_PROBE_SAMPLES: Final = 6
