"""What a recipe says of a job."""

from typing import Any, Literal

from fitcheck.spec.base import Spec

Part = Literal["weights", "adapters", "optimizer", "gradients", "layers", "activations", "unsharded", "offloaded"]
"""A part of a job's memory.

`layers` are the activations without the logits. `unsharded` is the weights and their state as they would be if
only pairs of cards shared them. `offloaded` is one card's share of the fp32 weights, gradients and Adam state.
"""


class Reach(Spec):
    """How far something could move the memory, as a share of each part."""

    less: dict[Part, float] = {}
    more: dict[Part, float] = {}


class RecipeReading(Spec):
    """What was taken from another tool's file."""

    path: str
    tool: str
    model: str | None = None
    options: dict[str, Any] = {}
    sources: dict[str, str] = {}
    """For each option, the key that set it, or the tool's default."""
    warnings: list[str] = []
    assumptions: list[str] = []
    unmodelled: dict[str, Reach] = {}
    """What the job leaves out, by key. The band allows for each."""
