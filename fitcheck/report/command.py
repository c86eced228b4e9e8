"""The answer for a user's own command: an estimate's screen, with the command's facts."""

from rich.console import Group, RenderableType

from fitcheck.report import estimate
from fitcheck.report.text import card_line, mib, parameters, text
from fitcheck.spec.command import CommandEstimate, CommandRun, Largest

_MOST_TENSORS = 3


def context_lines(answer: CommandEstimate) -> dict[str, str]:
    run, figures = answer.run, answer.predicted
    cards = f"{run.num_gpus:,} × " if run.num_gpus > 1 else ""
    lines = {"band": estimate.band(answer), "command": run.line}
    if figures.total_params:
        name = "" if answer.model_id == run.line else f"{answer.model_id}, "
        lines["model"] = (
            f"{name}{parameters(figures.total_params)} parameters, {parameters(figures.trainable_params)} trained"
        )
    lines["GPU"] = cards + card_line(answer.gpu) + (", on the null GPU" if run.device == "null" else ", measured")
    lines["ran"] = _what_ran(run)
    if run.largest_batch:
        shapes = list(run.largest_batch.items())[:_MOST_TENSORS]
        lines["batch"] = ", ".join(f"{name} {'×'.join(map(str, shape))}" for name, shape in shapes) + " at the largest"
    lines["with"] = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return lines


def _what_ran(run: CommandRun) -> str:
    steps = f"{run.steps:,} optimizer {'step' if run.steps == 1 else 'steps'}" if run.steps else "no training"
    endings = {"steps": "then it was stopped", "exit": "then it ended", "ready": "then it was ready to serve"}
    parts = [steps + (" and an evaluation" if run.evaluated else ""), endings.get(run.ended)]
    return ", ".join(filter(None, parts))


def largest_line(largest: Largest) -> str:
    trials = sorted(largest.trials, key=lambda trial: trial.number)
    tried = " · ".join(f"{it.number:,} {it.verdict.words.lower()} ({mib(it.process_mib)} MiB)" for it in trials)
    found = "no number fits" if largest.number is None else f"{largest.number:,} is the largest that fits"
    return f"{found}: {tried}"


def show(answer: CommandEstimate, explain: bool = False) -> RenderableType:
    view = estimate.show_footprint(answer, context_lines(answer), explain)
    return Group(text(largest_line(answer.largest), "bold"), "", view) if answer.largest else view
