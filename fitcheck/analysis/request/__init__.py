"""From what the user gave (a model, recipes, options) to a model and a job."""

from fitcheck.analysis.request.request import Request, resolve

__all__ = ["Request", "resolve"]
