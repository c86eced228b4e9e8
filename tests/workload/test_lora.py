"""Adapters land on the right projections, whatever they are called. Counts are r × (inputs + outputs), by hand."""

import pytest
import tiny
from support import estimate

from fitcheck.spec.errors import FitcheckError


@pytest.mark.parametrize(
    ("family", "targets", "features"),
    [
        ("llama", "standard", 256 + 192 + 192 + 256),
        ("llama", "minimal", 256 + 192),
        ("llama", "FULL", 896 + 3 * 384),
        ("llama", "q, down_proj", 256 + 384),
        ("gpt2", "standard", (128 + 384) + 256),
        ("gpt2", "all-linear", 768 + 2 * (128 + 512)),
        ("phi3", "minimal", 128 + 256),
        ("falcon", "standard", (128 + 192) + 256),
        ("deepseek_v3", "standard", (128 + 48) + (48 + 128) + (128 + 48) + (32 + 192) + 256),
        ("bert", "minimal", 2 * 256),
    ],
)
def test_trainable_parameters(family, targets, features):
    assert estimate(tiny.model(family), lora_targets=targets, lora_r=8).predicted.trainable_params == 2 * 8 * features


def test_a_typo_gets_the_nearest_target():
    with pytest.raises(FitcheckError, match=r"Did you mean.*gate_proj"):
        estimate(tiny.model(), lora_targets="gait_proj")


def test_saved_modules_are_trained_whole():
    plain, saved = (estimate(tiny.model(), modules_to_save=name).predicted for name in (None, "lm_head"))
    assert saved.trainable_params - plain.trainable_params == 1024 * 128
