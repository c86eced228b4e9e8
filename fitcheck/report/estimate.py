"""An estimate on one screen, verdict first."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from fitcheck.report.text import VERDICT_STYLES, card_line, flags, mib, notes, parameters, seconds, table
from fitcheck.spec.estimate import Estimate, Footprint, Moment, Verdict
from fitcheck.spec.recipe import RecipeReading

# Each component has its own glyph as well as its own colour, so the bar reads without colour.
_MARKS = [("█", "blue"), ("▚", "cyan"), ("▓", "magenta"), ("▞", "green"), ("▒", "yellow"), ("░", "bright_black")]
_LEVELS = "▁▂▃▄▅▆▇█"
_WIDTH = 72


def headline(answer: Footprint) -> str:
    figures, room = answer.predicted, answer.headroom_mib
    each = " on each GPU" if answer.ranks > 1 else " on the fullest card" if answer.by_card else ""
    return (
        f"needs {mib(figures.process_mib)} of {answer.gpu.capacity_mib:,} MiB{each}, "
        f"{mib(abs(room))} {'spare' if room >= 0 else 'short'}"
    )


def band(answer: Footprint) -> str:
    span = f"{mib(answer.predicted.process_low_mib)} to {mib(answer.predicted.process_high_mib)} MiB"
    return span + (": the capacity lies inside it, so it may go either way" if answer.verdict is Verdict.TIGHT else "")


def context_lines(answer: Estimate) -> dict[str, str]:
    figures = answer.predicted
    attention = (
        f" (runs {figures.attention})" if figures.attention and figures.attention not in answer.job.summary() else ""
    )
    lines = {
        "band": band(answer),
        "model": f"{answer.model_id} ({answer.model_origin}), {parameters(figures.total_params)} parameters, "
        f"{parameters(figures.trainable_params)} trained",
        "GPU": card_line(answer.gpu) + (f", calibrated by {answer.profile}" if answer.profile else ""),
        "job": answer.job.summary() + attention,
    }
    return lines | ({"engine": "formula"} if answer.engine == "formula" else {})


def show(answer: Estimate, explain: bool = False, context: dict[str, str] | None = None) -> RenderableType:
    return show_footprint(answer, context or context_lines(answer), explain)


def show_footprint(answer: Footprint, context: dict[str, str], explain: bool) -> RenderableType:
    return Group(*_sections(answer, explain, context))


def _sections(answer: Footprint, explain: bool, context: dict[str, str]) -> Iterator[RenderableType]:
    of_a_job = isinstance(answer, Estimate)
    recipes, terms = (answer.recipes, answer.terms) if isinstance(answer, Estimate) else ([], [])
    figures = answer.predicted
    yield Text.assemble((answer.verdict.words, VERDICT_STYLES[answer.verdict]), "  ", (headline(answer), "bold"))
    yield from (notes(f"{label:<7}", [line]) for label, line in context.items())
    yield from map(_recipe, recipes)
    yield notes("warning", answer.warnings, "yellow")
    yield ""
    yield _bar(answer)
    rows = [
        (Text.assemble(mark, " ", name), mib(size), f"{size / figures.total_mib:.0%}")
        for mark, (name, size) in zip(_MARKS, figures.components().items(), strict=True)
    ]
    yield table([f"at the peak, in {figures.peak_phase}", ">MiB", ">share"], rows)
    yield ""
    shown = (
        ("forward", "backward", "optimizer", "eval")
        if of_a_job
        else ("load", "forward", "backward", "optimizer", "eval")
    )
    phases = {phase: getattr(figures, f"peak_{phase}_mib") for phase in shown}
    yield notes(
        "tensors", [" · ".join(f"{phase} {mib(size)}" for phase, size in phases.items() if size) + " MiB at most"]
    )
    if answer.timeline:
        yield notes("step   ", _sparkline(answer.timeline))
    if answer.by_card:
        yield notes("cards  ", [" · ".join(f"{card.name} {mib(card.mib)}" for card in answer.by_card) + " MiB"])
    extras = [
        figures.step_seconds
        and f"about {seconds(figures.step_seconds)} a step" + (" (rough: often 20% off)" if of_a_job else ""),
        figures.host_ram_mib and f"{figures.host_ram_mib / 1024:,.1f} GiB of host RAM",
    ]
    yield notes("also   ", filter(None, [" · ".join(extra for extra in extras if isinstance(extra, str))]))
    if answer.largest_tensors:
        yield ""
        yield table(
            ["largest at the peak", ">MiB"],
            [(it.label, mib(it.mib)) for it in answer.largest_tensors[: None if explain else 3]],
        )
    for heading, shares in (
        (("by module" if of_a_job else "by line", answer.by_module), ("by kind of tensor", answer.by_kind))
        if explain
        else ()
    ):
        if shares:
            yield ""
            yield table([heading, ">tensors", ">MiB"], [(it.name, f"{it.count:,}", mib(it.mib)) for it in shares])
    if explain and terms:
        yield ""
        yield table(["term", "working", ">MiB"], [(it.name, it.working, mib(it.mib)) for it in terms])
    yield ""
    yield notes("assumed", answer.assumptions)


def _recipe(reading: RecipeReading) -> RenderableType:
    read = {name: value for name, value in reading.options.items() if value is not False}
    given = {name: value for name, value in read.items() if reading.sources.get(name) != "default"}
    defaults = {name: value for name, value in read.items() if name not in given}
    lines = [f"{reading.path} ({reading.tool}): {flags(given)}"] + [f"its defaults: {flags(defaults)}"] * bool(defaults)
    return notes("recipe ", lines)


def _bar(answer: Footprint) -> Text:
    """The whole width is the card, or the need if that is larger; | marks the card's capacity."""
    scale = _WIDTH / max(answer.gpu.capacity_mib, answer.predicted.total_mib)
    cells: list[tuple[str, str]] = []
    total = 0.0
    for mark, size in zip(_MARKS, answer.predicted.components().values(), strict=True):
        total += size
        cells += [mark] * (round(total * scale) - len(cells))
    cells += [("·", "dim")] * (_WIDTH - len(cells))
    cells.insert(round(answer.gpu.capacity_mib * scale), ("|", "bold"))
    return Text.assemble(*cells)


def _sparkline(timeline: list[Moment], width: int = 60) -> list[str]:
    """Tensor memory through the step, with the phases written under it."""
    groups = [timeline[at * len(timeline) // width : (at + 1) * len(timeline) // width] for at in range(width)]
    tops = [max(group, key=lambda moment: moment.allocated_mib) for group in groups if group]
    highest = max(moment.allocated_mib for moment in tops) or 1
    line = "".join(_LEVELS[round(moment.allocated_mib / highest * (len(_LEVELS) - 1))] for moment in tops)
    labels, phase = "", None
    for at, moment in enumerate(tops):
        if moment.phase != phase and at >= len(labels):
            labels, phase = labels.ljust(at) + moment.phase + " ", moment.phase
    return [line, labels.rstrip()]
