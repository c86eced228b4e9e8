"""fitcheck calibrate"""

from pathlib import Path
from typing import Annotated

import typer

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, NoCache, RunFiles
from fitcheck.report.comparison import show_calibration


def calibrate(
    runs: RunFiles,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the calibration that estimate picks up.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write nothing.")] = False,
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Learn context size, residual fragmentation, the band and step-time efficiency from measured runs.

    fitcheck calibrate runs/ --dry-run
    """
    with output.working("Predicting the runs"):
        result = api.calibrate(*runs, out=out, dry_run=dry_run, cache=not no_cache)
    output.warn(result.skipped, "skipped")
    output.answer(result, show_calibration, as_json)
    return 0
