"""fitcheck models"""

from fitcheck.cli import output
from fitcheck.cli.options import AsJson
from fitcheck.report import tables
from fitcheck.report.text import text
from fitcheck.sources.catalogue import entries


def models(as_json: AsJson = False) -> int:
    """List the models that answer offline and without a token."""
    rows = [
        {"id": name, "model_type": entry["config"]["model_type"], "params": entry["params"]}
        for name, entry in entries().items()
    ]
    if as_json:
        output.show_json({"schema_version": 1, "models": rows})
    else:
        output.show(tables.models(rows))
        output.show(
            text("Instruct variants and the usual mirrors resolve to these. Any other Hub id works online.", "dim")
        )
    return 0
