"""The built-in GPUs and models."""

from typing import Any

from rich.console import RenderableType

from fitcheck.report.text import mib, parameters, table


def gpus(rows: list[dict[str, Any]]) -> RenderableType:
    def row(gpu: dict[str, Any]) -> tuple[object, ...]:
        context = ("" if gpu["context_measured"] else "~") + mib(gpu["context_mib"])
        rate, bandwidth = gpu["tflops"].get("fp16"), gpu["bandwidth_gb_s"]
        return (
            gpu["key"],
            gpu["name"],
            mib(gpu["capacity_mib"]),
            context,
            gpu["compute_capability"],
            mib(rate),
            mib(bandwidth),
        )

    return table(["key", "name", ">MiB", ">context", ">arch", ">TFLOP/s", ">GB/s"], map(row, rows))


def models(rows: list[dict[str, Any]]) -> RenderableType:
    return table(
        ["model", "type", ">parameters"], [(it["id"], it["model_type"], parameters(it["params"])) for it in rows]
    )
