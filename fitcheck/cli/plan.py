"""fitcheck plan"""

from fitcheck.analysis.estimator import Estimator
from fitcheck.analysis.plan import Planner
from fitcheck.analysis.request import resolve
from fitcheck.cli import output
from fitcheck.cli.options import AsJson, Given, Html, ModelName, NoCache, ProfilePath, Recipes, takes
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
    profile: ProfilePath = None,
    no_cache: NoCache = False,
    html: Html = None,
    as_json: AsJson = False,
) -> int:
    """Search for what fits. Options that you give stay fixed. Exits 1 if nothing does.

    fitcheck plan Qwen/Qwen2.5-7B-Instruct --gpu t4

    fitcheck plan Qwen/Qwen3-32B --no-lora --grad-checkpoint --search gpu
    """
    how, request = PlanSettings.of(**settings), resolve(model, options, recipe or ())
    output.warn(line for reading in request.recipes for line in reading.warnings)
    with output.working("Searching"):
        result = Planner(Estimator.of(request.model, profile, not no_cache), request, how).plan()
    report.add_commands(result, model, recipe or (), profile)
    output.answer(result, report.show, as_json, html)
    return 0 if result.choices else 1
