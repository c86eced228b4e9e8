"""Plotly figures, as plain data. Plotly reads a few HTML tags in labels, so every name is escaped."""

from html import escape
from itertools import groupby
from typing import Any

from fitcheck.report.comparison import truth_name
from fitcheck.report.text import mib, printable
from fitcheck.spec.estimate import COMPONENTS, Footprint, Share, Verdict
from fitcheck.spec.plan import Cell
from fitcheck.spec.run import TIERS, Comparison

Figure = dict[str, Any]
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
_VERDICTS = {Verdict.FITS: "#2e9e6b", Verdict.TIGHT: "#d9a400", Verdict.OOM: "#c8553d"}


def _label(name: str) -> str:
    return escape(printable(name), quote=False)


def timeline(answer: Footprint) -> Figure:
    moments = answer.timeline
    steps = list(range(len(moments)))
    data: list[Figure] = [
        {
            "name": label,
            "x": steps,
            "y": sizes,
            "stackgroup": "tensors",
            "line": {"width": 0, "color": _COLOURS[kind]},
            "fillcolor": _COLOURS[kind],
            "hovertemplate": "%{y:,.0f} MiB",
        }
        for kind, label in COMPONENTS.items()
        if any(sizes := [moment.components_mib.get(kind, 0) for moment in moments])
    ]
    names = ["".join(f"<br>{_label(name)}" for name in moment.largest) for moment in moments]
    room = answer.gpu.capacity_mib - answer.predicted.context_mib
    highest = max(max(moment.reserved_mib, moment.allocated_mib) for moment in moments)
    top = max(highest, room) if room < 4 * highest else highest  # A far larger card would flatten the step.
    data += [
        {
            "name": "reserved",
            "x": steps,
            "y": [it.reserved_mib for it in moments],
            "text": names,
            "mode": "lines",
            "line": {"color": _NEUTRAL, "dash": "dot"},
            "hovertemplate": "%{y:,.0f} MiB<br><b>largest activations</b>%{text}",
        },
        {
            "name": f"card less context, {room:,.0f}",
            "x": [0, steps[-1]],
            "y": [room, room],
            "mode": "lines",
            "line": {"color": _LIMIT},
            "hoverinfo": "skip",
        },
    ]
    phases = [
        (phase, [at for at, _ in group]) for phase, group in groupby(enumerate(moments), key=lambda pair: pair[1].phase)
    ]
    borders = [
        {
            "type": "line",
            "x0": ats[0],
            "x1": ats[0],
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "line": {"color": _NEUTRAL, "width": 1},
        }
        for _, ats in phases[1:]
    ]
    axis = {
        "tickvals": [(ats[0] + ats[-1]) / 2 for _, ats in phases],
        "ticktext": [phase for phase, _ in phases],
        "showgrid": False,
        "unifiedhovertitle": {"text": " "},
    }
    layout = {
        "height": 420,
        "hovermode": "x unified",
        "shapes": borders,
        "xaxis": axis,
        "yaxis": {"title": {"text": "MiB"}, "range": [0, 1.05 * top]},
    }
    return {"title": "Memory through the step", "data": data, "layout": layout}


def bars(title: str, shares: list[Share]) -> Figure:
    """Names sit above their bars, which leaves a narrow screen its width."""
    rows = list(range(len(shares)))
    names = [
        {
            "x": 0,
            "y": row,
            "yshift": 14,
            "xanchor": "left",
            "showarrow": False,
            "text": f"{_label(it.name)}: {mib(it.mib)} MiB",
        }
        for row, it in enumerate(shares)
    ]
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "x": [it.mib for it in shares],
            "y": rows,
            "width": 0.3,
            "marker": {"color": _COLOURS["weight"]},
            "hoverinfo": "skip",
        }
    ]
    layout = {
        "height": 50 + 36 * len(shares),
        "annotations": names,
        "yaxis": {"visible": False, "range": [len(shares) - 0.5, -0.8]},
        "xaxis": {"title": {"text": "MiB"}},
    }
    return {"title": title, "data": data, "layout": layout}


def predicted_against_measured(comparison: Comparison) -> Figure:
    data: list[Figure] = []
    for tier, colour, symbol in zip(
        TIERS, ("weight", "activation", "gradient"), ("circle", "diamond-open", "cross-thin-open"), strict=True
    ):
        points = [(run, check) for run in comparison.runs for check in run.tiers if check.name == tier]
        data.append(
            {
                "name": tier,
                "mode": "markers",
                "marker": {"color": _COLOURS[colour], "symbol": symbol, "size": 9},
                "x": [check.measured for _, check in points],
                "y": [check.predicted for _, check in points],
                "text": [
                    f"{_label(run.model_id)}<br>{_label(run.config)}<br>{check.error_pct:+.2f}%"
                    for run, check in points
                ],
                "hovertemplate": "%{text}",
            }
        )
    top = 1.05 * max((size for trace in data for size in trace["x"] + trace["y"]), default=1)
    data.append(
        {
            "name": "exact",
            "x": [0, top],
            "y": [0, top],
            "mode": "lines",
            "line": {"color": _NEUTRAL, "width": 1},
            "hoverinfo": "skip",
        }
    )
    up, across = ("this run", "baseline") if comparison.baseline else ("predicted", truth_name(comparison.runs))
    layout = {"height": 460, "xaxis": {"title": {"text": f"{across}, MiB"}}, "yaxis": {"title": {"text": f"{up}, MiB"}}}
    return {"title": f"{up.capitalize()} against {across}", "data": data, "layout": layout}


def fit_map(title: str, cells: list[Cell]) -> Figure:
    order = list(_VERDICTS)
    data = [
        {
            "type": "heatmap",
            "x": [str(it.batch_size) for it in cells],
            "y": [f"{it.seq_len:,}" for it in cells],
            "z": [order.index(it.verdict) for it in cells],
            "zmin": 0,
            "zmax": 2,
            "showscale": False,
            "xgap": 3,
            "ygap": 3,
            "colorscale": [[at / 2, colour] for at, colour in enumerate(_VERDICTS.values())],
            "text": ["no" if it.verdict is Verdict.OOM else it.verdict.value for it in cells],
            "texttemplate": "%{text}",
            "textfont": {"color": "white"},
            "hovertext": [
                f"{it.process_mib:,.0f} MiB" if it.process_mib else "follows from a neighbour" for it in cells
            ],
            "hoverinfo": "text",
        }
    ]
    axes = {
        name: {"type": "category", "showgrid": False, "title": {"text": label}}
        for name, label in (("xaxis", "batch"), ("yaxis", "length"))
    }
    return {"title": title, "data": data, "layout": {"height": 340, **axes}}
