"""The charts of a page, drawn by Matplotlib as SVG that takes the page's colours and needs no script."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from fitcheck.report.text import mib, printable
from fitcheck.spec.estimate import COMPONENTS, Footprint, Moment, Share
from fitcheck.spec.run import TIERS, ComparedRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Tips = dict[str, str]
"""What the pointer shows over a shape, by the shape's id."""
# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = {
    "weight": "#0072b2",
    "lora": "#56b4e9",
    "optimizer": "#cc79a7",
    "gradient": "#009e73",
    "activation": "#e69f00",
    "overhead": "#999999",
}
_LIMIT, _NEUTRAL = "#d55e00", "#888888"
_INK = "#010101"
"""Stands for the page's text colour, for which Matplotlib has no name."""
_WIDTH_INCHES = 9
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fitcheck",  # The same result gives the same page.
    "text.parse_math": False,  # A name may hold dollar signs.
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "axes.edgecolor": _NEUTRAL,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": _NEUTRAL,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_THOUSANDS = "{x:,.0f}"
_FARTHEST_CARD = 4
"""A card more than this many times the peak is left off the chart, whose step it would flatten."""
_NARROWEST_PHASE = 0.06
"""The share of the timeline that has room for a name."""
_MOST_POINTS = 600


@dataclass
class Chart:
    """A part of a view that a page draws, and that a terminal shows in its own way or not at all."""

    title: str
    height_inches: float
    draw: Callable[["Axes"], Tips]
    in_terminal: RenderableType | None = None

    def __rich__(self) -> RenderableType:
        return Group() if self.in_terminal is None else self.in_terminal

    def svg(self) -> str:
        from matplotlib import style
        from matplotlib.figure import Figure

        written = io.StringIO()
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
            figure = Figure(figsize=(_WIDTH_INCHES, self.height_inches), layout="constrained")
            tips = self.draw(figure.add_subplot())
            no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(written, format="svg", transparent=True, metadata=no_metadata)
        return _for_a_page(written.getvalue(), tips)


def _for_a_page(svg: str, tips: Tips) -> str:
    from xml.etree import ElementTree

    root = ElementTree.fromstring(svg)
    for element in list(root.iter()):
        # Inside HTML, SVG needs no namespaces.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        if "style" in element.attrib:
            element.attrib["style"] = element.attrib["style"].replace(_INK, "currentColor")
        if tip := tips.get(element.attrib.pop("id", "") if element.tag == "g" else ""):
            element.set("class", "tip")
            ElementTree.SubElement(element, "title").text = tip
    del root.attrib["width"], root.attrib["height"]
    return ElementTree.tostring(root, encoding="unicode")


def timeline(answer: Footprint, in_terminal: RenderableType) -> Chart:
    return Chart("Memory through the step", 3.8, lambda axes: _draw_timeline(axes, answer), in_terminal)


def _draw_timeline(axes: "Axes", answer: Footprint) -> Tips:
    moments = answer.timeline
    times = range(len(moments))
    sizes = {kind: [moment.components_mib.get(kind, 0) for moment in moments] for kind in COMPONENTS}
    present = [kind for kind in COMPONENTS if any(sizes[kind])]
    if present:
        labels, colours = [COMPONENTS[kind] for kind in present], [_COLOURS[kind] for kind in present]
        axes.stackplot(times, [sizes[kind] for kind in present], labels=labels, colors=colours, linewidth=0)
    axes.plot(times, [moment.reserved_mib for moment in moments], ":", color=_NEUTRAL, label="reserved")
    top = max(1, *(max(moment.reserved_mib, moment.allocated_mib) for moment in moments))
    room = answer.gpu.capacity_mib - answer.predicted.context_mib
    if room < _FARTHEST_CARD * top:
        axes.axhline(room, color=_LIMIT, label=f"card less context, {room:,.0f}")
        top = max(top, room)
    _mark_phases(axes, moments)
    axes.set(ylabel="MiB", ylim=(0, 1.05 * top), xlim=(0, max(1, len(moments) - 1)))
    axes.yaxis.set_major_formatter(_THOUSANDS)
    axes.grid(axis="y")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    tips = {}
    for at, moment in enumerate(moments):
        axes.axvspan(at - 0.5, at + 0.5, color=_INK, alpha=0, linewidth=0, gid=f"moment{at}")
        tips[f"moment{at}"] = _describe(moment)
    return tips


def _mark_phases(axes: "Axes", moments: list[Moment]) -> None:
    middles, names, start = [], [], 0
    for phase, group in groupby(moment.phase for moment in moments):
        length = len(list(group))
        if start:
            axes.axvline(start, color=_NEUTRAL, linewidth=0.8)
        if length >= _NARROWEST_PHASE * len(moments) or start + length == len(moments):
            middles.append(start + (length - 1) / 2)
            names.append(phase)
        start += length
    axes.set_xticks(middles, names)
    axes.tick_params(axis="x", length=0)


def _describe(moment: Moment) -> str:
    lines = [f"{moment.phase}: {mib(moment.allocated_mib)} MiB of tensors, {mib(moment.reserved_mib)} reserved"]
    lines += [f"{name}: {mib(size)}" for kind, name in COMPONENTS.items() if (size := moment.components_mib.get(kind))]
    if moment.largest:
        lines += ["largest activations:", *map(printable, moment.largest)]
    return "\n".join(lines)


def bars(title: str, shares: list[Share], in_terminal: RenderableType) -> Chart:
    def draw(axes: "Axes") -> Tips:
        axes.barh(range(len(shares)), [share.mib for share in shares], height=0.3, color=_COLOURS["weight"])
        for row, share in enumerate(shares):
            tensors = "1 tensor" if share.count == 1 else f"{share.count:,} tensors"
            label = f"\N{NO-BREAK SPACE}{printable(share.name)}: {mib(share.mib)} MiB in {tensors}"
            axes.text(0, row - 0.27, label, in_layout=False)
        axes.set(xlabel="MiB", yticks=[], ylim=(len(shares) - 0.5, -0.8))
        axes.xaxis.set_major_formatter(_THOUSANDS)
        return {}

    return Chart(title, 0.7 + 0.36 * len(shares), draw, in_terminal)


def one_against_the_other(runs: list[ComparedRun], up: str, across: str) -> Chart:
    """Of many runs, the first are drawn."""
    drawn = runs[: _MOST_POINTS // len(TIERS)]

    def draw(axes: "Axes") -> Tips:
        tips: Tips = {}
        for tier, colour, marker in zip(TIERS, ("weight", "activation", "gradient"), "oD+", strict=True):
            axes.plot([], [], marker, color=_COLOURS[colour], label=tier)
            points = [(run, check) for run in drawn for check in run.tiers if check.name == tier]
            for run, check in points:
                name = f"point{len(tips)}"
                axes.plot(check.measured, check.predicted, marker, color=_COLOURS[colour], gid=name)
                tips[name] = f"{printable(run.model_id)}\n{printable(run.config)}\n{tier}: {check.error_pct:+.2f}%"
        top = 1.05 * max((max(check.measured, check.predicted) for run in drawn for check in run.tiers), default=1)
        axes.plot([0, top], [0, top], color=_NEUTRAL, linewidth=0.8, label="exact", zorder=1)
        axes.set(xlabel=f"{across}, MiB", ylabel=f"{up}, MiB", xlim=(0, top), ylim=(0, top))
        axes.xaxis.set_major_formatter(_THOUSANDS)
        axes.yaxis.set_major_formatter(_THOUSANDS)
        axes.grid()
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
        return tips

    which = "" if len(drawn) == len(runs) else f", for the first {len(drawn)} runs"
    return Chart(f"{up.capitalize()} against {across}{which}", 4.2, draw)
