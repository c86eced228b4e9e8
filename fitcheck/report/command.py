"""The answer for a user's own command: an estimate's screen, with the command's facts."""

from rich.console import Group, RenderableType

from fitcheck.report import footprint
from fitcheck.report.text import card_line, mib, parameters, table, text
from fitcheck.spec.command import CommandEstimate, CommandRun, Largest

_MOST_TENSORS = 3


def context_lines(answer: CommandEstimate) -> dict[str, str]:
    run, figures = answer.run, answer.predicted
    cards = f"{run.num_gpus:,} × " if run.num_gpus > 1 else ""
    lines = {"band": footprint.band(answer), "command": run.line}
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


def show(answer: CommandEstimate, explain: bool = False) -> RenderableType:
    search = [_search(answer.largest)] if answer.largest else []
    return Group(
        *search,
        footprint.heading(answer, context_lines(answer)),
        footprint.components(answer),
        *footprint.course(answer, ("load", *footprint.STEP_PHASES)),
        *footprint.holders(answer, "line", explain),
        footprint.assumptions(answer),
    )


def _search(largest: Largest) -> RenderableType:
    found = "No number fits." if largest.number is None else f"{largest.number:,} is the largest number that fits."
    trials = sorted(largest.trials, key=lambda trial: trial.number)
    rows = [(f"{trial.number:,}", trial.verdict.words.lower(), mib(trial.process_mib)) for trial in trials]
    return Group(text(found, "bold"), table([">tried", "verdict", ">MiB"], rows), "")
