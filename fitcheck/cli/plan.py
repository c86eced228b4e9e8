"""fitcheck plan"""

from fitcheck import api
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, CalibrationPath, Given, Html, Like, ModelName, NoCache, Recipes, takes
from fitcheck.report import plan as report
from fitcheck.spec.job import Job
from fitcheck.spec.plan import PlanSettings


@takes("options", Job)
@takes("settings", PlanSettings)
def plan(
    model: ModelName = None,
    *,
    options: Given,
    settings: Given,
    recipe: Recipes = None,
    like: Like = None,
    calibration: CalibrationPath = None,
    no_cache: NoCache = False,
    html: Html = None,
    as_json: AsJson = False,
) -> int:
    """Search for what fits. Options that you give stay fixed. Exits 1 if nothing does.

    fitcheck plan Qwen/Qwen2.5-7B-Instruct --gpu t4

    fitcheck plan Qwen/Qwen3-32B --no-lora --grad-checkpoint --search gpu
    """
    with output.working("Searching") as tell:
        result = api.plan(
            model,
            recipe=recipe,
            like=like,
            calibration=calibration,
            cache=not no_cache,
            progress=tell,
            **options,
            **settings,
        )
    output.warn(result.warnings)
    output.answer(result, report.show, as_json, html)
    return 0 if result.choices else 1
