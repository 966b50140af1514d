"""The layer class of each recipe, for loading a stored instrument."""

from collections.abc import Callable

from phi_core.layers.base import PhiLayer
from phi_core.layers.fast import FastLayer
from phi_core.layers.paper import PaperLayer
from phi_core.schemas.choices import RecipeName

LAYER_CLASSES: dict[RecipeName, Callable[..., PhiLayer]] = {"fast": FastLayer, "paper": PaperLayer}
