"""What a recipe says of a job."""

from typing import Any

from fitcheck.spec.base import Spec


class RecipeReading(Spec):
    """What was taken from another tool's file."""

    path: str
    tool: str
    model: str | None = None
    options: dict[str, Any] = {}
    sources: dict[str, str] = {}
    """For each option, the key that set it, or the tool's default."""
    warnings: list[str] = []
