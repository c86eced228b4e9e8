"""One self-contained page for a result. It needs no network."""

from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fitcheck.report import charts, command, estimate, plan, profiling
from fitcheck.report.advice import room
from fitcheck.report.comparison import truth_name
from fitcheck.report.text import flags, mib, percent, printable
from fitcheck.spec.command import CommandEstimate
from fitcheck.spec.estimate import Estimate, Footprint, Result
from fitcheck.spec.plan import Plan
from fitcheck.spec.profiling import ModelProfile
from fitcheck.spec.run import TIERS, Comparison, RunFile
from fitcheck.spec.version import __version__

Page = dict[str, Any]


def page(result: Result) -> str:
    builders: list[tuple[type, Any]] = [
        (ModelProfile, _profile),
        (Estimate, _estimate),
        (CommandEstimate, _command),
        (Comparison, _comparison),
        (Plan, _plan),
        (RunFile, _run),
    ]
    content = next(build(result) for kind, build in builders if isinstance(result, kind))
    environment = Environment(loader=PackageLoader("fitcheck.report"), autoescape=True, undefined=StrictUndefined)
    library = (
        (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
        if content.get("charts")
        else ""
    )
    empty: Page = {"verdict": None, "facts": {}, "warnings": [], "charts": [], "tables": [], "notes": []}
    return environment.get_template("page.html").render(empty | content, library=library, version=__version__)


def _table(title: str, headings: list[str], rows: Any) -> Page:
    return {"title": title, "headings": headings, "rows": [[printable(cell) for cell in row] for row in rows]}


def _footprint(answer: Footprint, facts: dict[str, str], grouped_by: str) -> Page:
    figures = answer.predicted
    components = [(name, mib(size)) for name, size in figures.components().items()]
    largest = [(it.label, mib(it.mib)) for it in answer.largest_tensors]
    return {
        "title": answer.model_id,
        "verdict": answer.verdict,
        "headline": estimate.headline(answer),
        "facts": facts,
        "warnings": list(answer.warnings),
        "charts": [charts.timeline(answer), charts.bars(f"The peak, by {grouped_by}", answer.by_module)]
        if answer.timeline
        else [],
        "tables": [
            _table(f"At the peak, in {figures.peak_phase}", ["component", ">MiB"], components),
            _table("Largest at the peak", ["tensors", ">MiB"], largest),
        ],
        "notes": answer.assumptions,
    }


def _estimate(answer: Estimate) -> Page:
    content, advice = _footprint(answer, estimate.context_lines(answer), "module"), answer.advice
    if advice and advice.max_batch_size:
        content["facts"]["room"] = room(answer, advice)
    changes = [*advice.changes, *filter(None, [advice.combined])] if advice else []
    content["warnings"] += [line for reading in answer.recipes for line in reading.warnings]
    content["tables"] += [
        _table("Terms", ["term", "working", ">MiB"], [(it.name, it.working, mib(it.mib)) for it in answer.terms]),
        _table(
            "What to change",
            ["change", "options", ">needs MiB", "then", "cost"],
            [(it.title, flags(it.options), mib(it.process_mib), it.verdict.words.lower(), it.cost) for it in changes],
        ),
    ]
    return content


def _command(answer: CommandEstimate) -> Page:
    searched = {"search": command.largest_line(answer.largest)} if answer.largest else {}
    return _footprint(answer, searched | command.context_lines(answer), "line")


def _profile(result: ModelProfile) -> Page:
    content: Page = _estimate(result) | {"facts": profiling.context_lines(result)}
    headings = profiling.COST_HEADINGS
    tree = [
        (profiling.tree_label(row).replace(" ", "\u2003"), *profiling.cost_cells(row), row.line)
        for row in result.modules
    ]
    if result.run:
        content["facts"][f"on {result.run.device}"] = "; ".join(profiling.run_lines(result.run))
    if choice := result.checkpointing:
        content["facts"]["checkpoint"] = profiling.chosen_blocks(choice)
        content["tables"].append(_table("Checkpointing", *profiling.checkpoint_columns(choice)))
    content["tables"] += [
        _table("Stages", *profiling.stage_columns(result.stages)),
        _table("Modules (MiB and FLOPs)", ["module", *headings, "line"], tree),
        _table("Lines", ["line", *headings], [(row.name, *profiling.cost_cells(row)) for row in result.lines]),
        _table(
            "Operators", ["operator", *headings], [(row.name, *profiling.cost_cells(row)) for row in result.operators]
        ),
        _table(
            "Tensors that survive each step",
            ["made at", "operator", ">bytes a step"],
            [(it.line, it.op, it.bytes_per_step) for it in result.leaks],
        ),
    ]
    return content


def _comparison(result: Comparison) -> Page:
    runs = [
        (run.model_id, run.config, *(percent(run.error_pct[tier]) for tier in TIERS), run.miss or "")
        for run in result.runs
    ]
    spots = [
        (it.name, f"{it.predicted:,.2f}", f"{it.measured:,.2f}", percent(it.error_pct))
        for it in result.runs[0].spot_checks
    ]
    return {
        "title": "Comparison",
        "headline": (
            f"{len(result.runs):,} {'run' if len(result.runs) == 1 else 'runs'} against "
            f"{result.baseline or 'the prediction'}"
        ),
        "facts": {
            tier: f"mean error {it.mean_abs_pct:.2f}%, worst {it.worst_pct:.2f}%" for tier, it in result.summary.items()
        },
        "warnings": result.skipped,
        "charts": [charts.predicted_against_measured(result)],
        "tables": [
            _table("Runs", ["model", "job", *(f">{tier}" for tier in TIERS), "miss"], runs),
            _table(
                "Spot checks",
                ["", ">predicted", f">{truth_name(result.runs)}", ">error"],
                spots if len(result.runs) == 1 else [],
            ),
        ],
    }


def _plan(result: Plan) -> Page:
    commands = [(number, it.command, "; ".join(it.recipe_lines)) for number, it in enumerate(result.choices, 1)]
    return {
        "title": result.model_id,
        "headline": plan.headline(result),
        "warnings": result.notes,
        "charts": [charts.fit_map(plan.map_title(result), result.map)] if result.map else [],
        "tables": [_table("Settings", *plan.columns(result)), _table("Commands", ["", "command", ""], commands)],
    }


def _run(file: RunFile) -> Page:
    facts = file.measured.model_dump(exclude_none=True, exclude={"weight_breakdown"})
    return {
        "title": file.model_id,
        "headline": f"{file.model_id} on {file.gpu}: {file.config}",
        "tables": [_table("On the null GPU" if file.null_gpu else "Measured", ["", ">"], facts.items())],
        "notes": file.assumptions,
    }
