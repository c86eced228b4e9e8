"""Other tools' files as job options. One module a tool; each applies that tool's own defaults."""

from fitcheck.sources.recipes.reader import combine, read_recipes

__all__ = ["combine", "read_recipes"]
