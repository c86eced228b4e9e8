import json

import pytest
from support import SHARED, needs_shared

from fitcheck.sources import catalogue
from fitcheck.sources.models import from_catalogue


@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("Qwen/Qwen2.5-1.5B", 131_072),
        ("Qwen/Qwen2.5-1.5B-Instruct", 32_768),
        ("unsloth/Qwen2.5-14B-Instruct-bnb-4bit", 32_768),
        ("qwen2.5-7b", 131_072),
        ("Qwen/Qwen3-8B-Base", 32_768),
        ("meta-llama/Llama-4-Scout-17B-16E-Instruct", 10_485_760),
    ],
)
def test_a_variant_has_its_own_context_length(name, length):
    assert from_catalogue(name).context_length == length


@needs_shared
def test_every_published_config_that_the_catalogue_answers_for_has_its_context_length():
    for path in (SHARED / "models").glob("*/*/config.json"):
        published = json.loads(path.read_text()).get("max_position_embeddings")
        found = catalogue.config_of("/".join(path.parts[-3:-1]))
        if found and published:
            assert found.config.get("text_config", found.config)["max_position_embeddings"] == published, path


def test_no_parameter_count_is_shown_with_an_exponent(cli):
    assert "e+0" not in cli("models").out
