"""The API takes what Python users pass, and raises only FitcheckError for what it cannot take."""

import pytest
import tiny

import fitcheck

MODEL = "Qwen/Qwen3-0.6B"


def test_numbers_lists_and_paths(tmp_path):
    typed = fitcheck.estimate(str(tiny.saved(tmp_path)), engine="formula", gpu="4090", lora_targets="q_proj,v_proj")
    assert fitcheck.estimate(tmp_path, engine="formula", gpu=4090, lora_targets=["q_proj", "v_proj"]) == typed
    assert fitcheck.Job.of(gpu=4090, torch_version=2.9).torch_version == "2.9"


BAD_CALLS = {
    "no model": lambda: fitcheck.estimate(),
    "a number as the model": lambda: fitcheck.estimate(7),
    "a NUL in the model": lambda: fitcheck.estimate("a\0b"),
    "an unknown option": lambda: fitcheck.estimate(MODEL, batchsize=2),
    "a dict as the GPU": lambda: fitcheck.estimate(MODEL, gpu={}),
    "a list as the loop": lambda: fitcheck.estimate(MODEL, loop=["sft"]),
    "a list as the optimizer": lambda: fitcheck.estimate(MODEL, optimizer=["sgd"]),
    "no engine": lambda: fitcheck.estimate(MODEL, engine=None),
    "a number as the recipe": lambda: fitcheck.estimate(MODEL, recipe=7),
    "a number as the tool": lambda: fitcheck.estimate(MODEL, like=7),
    "a number as the calibration": lambda: fitcheck.estimate(MODEL, calibration=7),
    "an unknown search": lambda: fitcheck.plan(MODEL, search="best"),
    "nothing to serve": lambda: fitcheck.infer(None),
    "a number as the log": lambda: fitcheck.diagnose(7),
    "an exception of another kind": lambda: fitcheck.diagnose(KeyError("labels")),
    "no runs": lambda: fitcheck.compare(),
    "a number as a run": lambda: fitcheck.calibrate(7, dry_run=True),
    "an open quote": lambda: fitcheck.run("python 'train.py"),
    "a number as the command": lambda: fitcheck.run(7),
    "a number to profile": lambda: fitcheck.profile(7),
    "a dict as the result": lambda: fitcheck.save_html({}, "page.html"),
    "no path for the page": lambda: fitcheck.save_html(fitcheck.estimate(MODEL, engine="formula"), None),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_input_is_a_fitcheck_error(case):
    with pytest.raises(fitcheck.FitcheckError, match=r"^[^\n]+$"):
        BAD_CALLS[case]()


def test_recipes_may_be_any_iterable(tmp_path):
    (tmp_path / "a.yaml").write_text("base_model: Qwen/Qwen3-0.6B\nrl: grpo\n")
    for recipes in (tmp_path.glob("*.yaml"), {tmp_path / "a.yaml"}):
        with pytest.raises(fitcheck.FitcheckError, match="grpo"):
            fitcheck.estimate(recipe=recipes)


def test_diagnose_takes_options_without_a_model():
    log = "CUDA out of memory. Tried to allocate 9.00 GiB (GPU 0; 14.76 GiB total capacity; 8.77 GiB already allocated;"
    assert fitcheck.diagnose(log, gpu="4090").requested_mib == 9216
