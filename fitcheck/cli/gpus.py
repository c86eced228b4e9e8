"""fitcheck gpus"""

from fitcheck.cli import output
from fitcheck.cli.options import AsJson
from fitcheck.report import tables
from fitcheck.report.text import text
from fitcheck.sources.gpus import all_gpus, user_table


def gpus(as_json: AsJson = False) -> int:
    """List the known GPUs, with the capacity that CUDA really reports."""
    rows = [
        gpu.model_dump(mode="json") | {"context_mib": gpu.context, "context_measured": gpu.context_mib is not None}
        for gpu in all_gpus().values()
    ]
    if as_json:
        output.show_json({"schema_version": 1, "gpus": rows})
    else:
        output.show(tables.gpus(rows))
        output.show(
            text(
                f"~ marks a derived figure, and --json has the sources. Add or override cards in {user_table()}.", "dim"
            )
        )
    return 0
