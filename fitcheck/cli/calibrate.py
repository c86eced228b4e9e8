"""fitcheck calibrate"""

from pathlib import Path
from typing import Annotated

import typer

from fitcheck.analysis import calibrate as analysis
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, NoCache, RunFiles
from fitcheck.report.comparison import show_calibration
from fitcheck.sources import profiles
from fitcheck.sources.runs import read_runs


def calibrate(
    runs: RunFiles,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the profile that estimate picks up.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Write nothing.")] = False,
    no_cache: NoCache = False,
    as_json: AsJson = False,
) -> int:
    """Learn context size, residual fragmentation, the band and step-time efficiency from measured runs.

    fitcheck calibrate runs/ --dry-run
    """
    path = out or profiles.default_path()
    with output.working("Predicting the runs"):
        result = analysis.calibrate(*read_runs(runs), profiles.existing_profile(path), not no_cache)
    output.warn(result.skipped, "skipped")
    if not dry_run:
        kept = profiles.save_profile(result.profile, path)
        result.written_to, result.previous_kept_at = str(path), str(kept) if kept else None
    output.answer(result, show_calibration, as_json)
    return 0
