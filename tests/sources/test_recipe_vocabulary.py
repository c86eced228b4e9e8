"""The lists of keys, against the argument classes of the libraries that are installed."""

import dataclasses

import peft
import pytest
import transformers
import trl
from recipe_files import MODEL, TRL, assert_has, read

from fitcheck.analysis.request import resolve
from fitcheck.sources.recipes import reach, vocabulary
from fitcheck.spec.errors import FitcheckError


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["SFTConfig", "DPOConfig", "ModelConfig", "ScriptArguments"])
def test_every_key_of_trl_is_read_or_listed(name):
    sections = ("model_init_kwargs", "fsdp_config")
    names = [
        field.name for field in dataclasses.fields(getattr(trl, name)) if field.init and field.name not in sections
    ]
    unlisted = [name for name in names if vocabulary.TRL.reach_of(name, "set") is reach.UNKNOWN]
    for key in unlisted:
        try:
            warnings = read({"dpo.yaml": f"{TRL}{key}: 1"}).warnings
        except FitcheckError:  # It was read, and 1 is no value for it.
            continue
        assert not [line for line in warnings if line.startswith("Not known")]


def test_objects_as_the_recipe():
    arguments = trl.SFTConfig(per_device_train_batch_size=3, max_length=256, bf16=False, optim="adafactor")
    request = resolve(MODEL, {}, [arguments, peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj"])])
    assert request.warnings == []
    assert_has(request.job, loop="sft", batch_size=3, seq_len=256, optimizer="adafactor", grad_checkpoint=True)
    assert_has(request.job, lora_r=4, lora_targets="k_proj,q_proj")
    assert request.recipe_lines({"batch_size": 1}) == ["per_device_train_batch_size=1"]

    request = resolve(MODEL, {"seq_len": 64}, [transformers.TrainingArguments(eval_strategy="epoch")])
    assert request.warnings == []
    assert_has(request.job, loop="trainer", batch_size=8, eval_batch_size=8, no_lora=True, grad_checkpoint=False)


def test_an_object_of_another_kind_is_refused():
    with pytest.raises(FitcheckError, match="another of TRL's methods"):
        resolve(MODEL, {}, [trl.RewardConfig(bf16=False)])
    with pytest.raises(FitcheckError, match="not dict"):
        resolve(MODEL, {}, [{"bf16": True}])
