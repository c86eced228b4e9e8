"""The built-in GPUs and models."""

from typing import Any

from rich.console import RenderableType

from fitcheck.report.text import mib, parameters, table


def _marked(size_mib: float, derived: bool) -> str:
    return f"~{mib(size_mib)}" if derived else mib(size_mib)


def gpus(rows: list[dict[str, Any]]) -> RenderableType:
    def row(gpu: dict[str, Any]) -> tuple[object, ...]:
        context = _marked(gpu["context_mib"], derived=not gpu["context_measured"])
        capacity = _marked(gpu["capacity_mib"], derived=gpu["capacity_derived"])
        rate, bandwidth = gpu["tflops"].get("fp16"), gpu["bandwidth_gb_s"]
        return (
            gpu["key"],
            gpu["name"],
            capacity,
            context,
            gpu["compute_capability"],
            mib(rate),
            mib(bandwidth),
        )

    return table(["key", "name", ">MiB", ">context", ">arch", ">TFLOP/s", ">GB/s"], map(row, rows))


def models(rows: list[dict[str, Any]]) -> RenderableType:
    cells = [(model["id"], model["model_type"], parameters(model["params"])) for model in rows]
    return table(["model", "type", ">parameters"], cells)
