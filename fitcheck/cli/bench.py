"""fitcheck bench"""

from pathlib import Path
from typing import Annotated

import typer

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import OUTPUT, AsJson, Given, takes
from fitcheck.report.profiling import benchmark_csv, show_benchmark
from fitcheck.spec.profiling import BenchSettings


@takes("settings", BenchSettings)
def bench(
    *,
    settings: Given,
    save: Annotated[
        bool, typer.Option("--save", help="Keep the achieved rates in your calibration, for step times.")
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep them in this calibration instead.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.", rich_help_panel=OUTPUT)] = False,
    as_json: AsJson = False,
) -> int:
    """Time layers and whole models on the local device, forward and backward.

    fitcheck bench --quick --save
    """
    result = api.bench(save=save, out=out, **settings)
    if as_csv and not as_json:
        output.write(benchmark_csv(result))
    else:
        output.answer(result, show_benchmark, as_json)
    return 0
