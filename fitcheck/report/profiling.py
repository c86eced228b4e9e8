"""A model's profile and a device's benchmark."""

import json
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType

from fitcheck.replay.tape import Op
from fitcheck.report import estimate
from fitcheck.report.comparison import csv_text
from fitcheck.report.text import count, mib, notes, percent, seconds, table, text, unwrapped
from fitcheck.spec.profiling import OWN_CODE, Benchmark, CheckpointChoice, Cost, ModelProfile, RealRun, Stage, Timing

_ROWS, _SMALLEST_SHARE = 8, 0.01
Columns = tuple[list[str], list[list[str]]]
_COST_HEADINGS = [">weights", ">saved", ">temp", ">forward", ">backward", ">calls"]


def _cost_cells(row: Cost) -> list[str]:
    sizes = [mib(size) if size else "-" for size in (row.weight_mib, row.saved_mib, row.temporary_mib)]
    return [
        *sizes,
        *(count(flops) if flops else "-" for flops in (row.forward_flops, row.backward_flops)),
        f"{row.calls:,}",
    ]


def _tree_label(row: Cost) -> str:
    leaf = row.name.rpartition(".")[2] or "(all)"
    return " " * row.depth + (f"×{row.repeats}" if leaf == "*" else leaf)


def context_lines(result: ModelProfile) -> dict[str, str]:
    lines, figures = estimate.context_lines(result), result.predicted
    if result.model_origin == OWN_CODE:
        lines["job"] = f"its own step, at batch {result.job.batch_size:,}"
    lines["params"] = f"{figures.total_params:,}, of which {figures.trainable_params:,} are trained"
    lines["FLOPs"] = f"{count(figures.forward_flops or 0)} forward, {count(figures.backward_flops or 0)} backward"
    return lines | ({} if result.max_batch_size is None else {"room": f"up to batch {result.max_batch_size:,}"})


def show(result: ModelProfile, explain: bool = False) -> RenderableType:
    return Group(estimate.show(result, explain, context_lines(result)), *_sections(result, None if explain else _ROWS))


def _sections(result: ModelProfile, most: int | None) -> Iterator[RenderableType]:
    root = result.modules[0]

    def matters(row: Cost) -> bool:
        return any(
            getattr(row, field) > _SMALLEST_SHARE * getattr(root, field)
            for field in ("weight_mib", "saved_mib", "forward_flops")
        )

    yield ""
    hint = " --explain lists every row." if most else ""
    yield text(f"Sizes in MiB; forward and backward in FLOPs.{hint}", "dim")
    rows = [
        (_tree_label(row), *_cost_cells(row)[:5], row.line) for row in result.modules if most is None or matters(row)
    ]
    yield table(["module", *_COST_HEADINGS[:5], "line"], rows)
    for heading, costs in (("line", result.lines), ("operator", result.operators)):
        yield ""
        yield table([heading, *_COST_HEADINGS], [(row.name, *_cost_cells(row)) for row in costs[:most]])
    if result.leaks:
        yield ""
        yield text("Memory grows with every step. These tensors survive it:", "bold yellow")
        leaks = [
            (leak.line, f"{leak.op} {leak.shape}", leak.count_per_step, f"{leak.bytes_per_step:,}")
            for leak in result.leaks[:most]
        ]
        yield table(["made at", "tensor", ">a step", ">bytes a step"], leaks)
    if result.run:
        yield from _run(result.run, most)
    if result.checkpointing:
        yield from _checkpointing(result.checkpointing)
    if result.stages:
        yield ""
        yield table(*_stage_columns(result.stages))


def _stage_columns(stages: list[Stage]) -> Columns:
    rows = [
        [f"{stage.first} to {stage.last}", str(stage.blocks), f"{stage.time_share:.0%}", mib(stage.peak_mib)]
        for stage in stages
    ]
    return ["pipeline stage (1F1B, this batch a micro-batch)", ">blocks", ">time", ">peak MiB"], rows


def _run_lines(run: RealRun) -> list[str]:
    predicted = f"; predicted {seconds(run.predicted_step_seconds)}" if run.predicted_step_seconds else ""
    error = percent(100 * (run.predicted_peak_mib / run.peak_allocated_mib - 1))
    lines = [
        f"{seconds(run.step_seconds)} a step, {run.samples_per_second:,.1f} samples a second{predicted}",
        f"peak {run.peak_allocated_mib:,.1f} MiB of tensors; predicted {run.predicted_peak_mib:,.1f} ({error})",
    ]
    if not run.settled:
        lines.append("no two rounds agreed within 5%: the machine is busy")
    return lines


def _run(run: RealRun, most: int | None) -> Iterator[RenderableType]:
    yield ""
    yield notes(f"on {run.device}", _run_lines(run))
    yield table(
        ["operator", ">calls", ">time"],
        [(operator.name, f"{operator.calls:,}", seconds(operator.seconds)) for operator in run.operators[:most]],
    )


def _checkpoint_columns(choice: CheckpointChoice) -> Columns:
    rows = [
        [strategy.name, mib(strategy.peak_mib), f"{strategy.recomputed_share:.0%}"] for strategy in choice.strategies
    ]
    return [f"checkpointing, for {mib(choice.budget_mib)} MiB of tensors", ">peak MiB", ">recomputed"], rows


def _checkpointing(choice: CheckpointChoice) -> Iterator[RenderableType]:
    yield ""
    yield table(*_checkpoint_columns(choice))
    if choice.blocks is None:
        yield text("No choice of blocks meets that budget. Lower the batch.", "bold red")
        return
    yield notes("blocks", [", ".join(choice.blocks) or "none is needed"])
    if choice.code:
        yield ""
        yield from (unwrapped(line, "cyan") for line in choice.code.splitlines())


def chrome_trace(result: ModelProfile, ops: list[Op], seconds_of: Callable[[Op], float]) -> str:
    """For Perfetto: the predicted operators end to end, the memory beside them, and any measured times below."""
    tracks = {1: "phase", 2: f"predicted on {result.gpu.name}", 3: "measured, summed by operator"}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": name}} for tid, name in tracks.items()
    ]
    now, phases = 0.0, dict[str, list[float]]()
    for op in ops:
        length = seconds_of(op) * 1e6
        events.append(
            {
                "ph": "X",
                "name": op.name,
                "cat": op.phase,
                "pid": 1,
                "tid": 2,
                "ts": now,
                "dur": length,
                "args": op._asdict(),
            }
        )
        span = phases.setdefault(op.phase, [now, now])
        now += length
        span[1] = now
    for phase, (start, end) in phases.items():
        moments = [moment for moment in result.timeline if moment.phase == phase]
        events.append({"ph": "X", "name": phase, "pid": 1, "tid": 1, "ts": start, "dur": end - start})
        events += [
            {
                "ph": "C",
                "name": "MiB",
                "pid": 1,
                "ts": start + (end - start) * at / len(moments),
                "args": moment.components_mib,
            }
            for at, moment in enumerate(moments)
        ]
    now = 0.0
    for timed in result.run.operators if result.run else ():
        events.append({"ph": "X", "name": timed.name, "pid": 1, "tid": 3, "ts": now, "dur": timed.seconds * 1e6})
        now += timed.seconds * 1e6
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def show_benchmark(result: Benchmark) -> RenderableType:
    rows = [
        (
            f"{timing.op} {timing.size} {timing.dtype} {timing.direction}",
            seconds(timing.seconds),
            f"{timing.tflops:.3g}",
            f"{timing.flops_per_byte:,.0f}",
            f"{timing.bandwidth_gb_s:,.1f}",
            count(timing.examples_per_second),
        )
        for timing in result.timings
    ]
    rates = result.rates
    achieved = [f"{rate:.3g} TFLOP/s in {dtype}" for dtype, rate in rates.tflops.items()] if rates else []
    achieved += [f"{rates.bandwidth_gb_s:,.0f} GB/s, {rates.launch_us:.1f} µs an operator"] if rates else []
    return Group(
        table([f"on {result.device}", ">time", ">TFLOP/s", ">FLOP/B", ">GB/s", ">items/s"], rows),
        "",
        notes("achieved", achieved),
        notes("saved to", filter(None, [result.saved_to])),
    )


def benchmark_csv(result: Benchmark) -> str:
    return csv_text(list(Timing.model_fields), (timing.model_dump().values() for timing in result.timings))
