"""The job and the model of a run file from before `schema_version`, which holds neither whole."""

from typing import Any

from pydantic import PositiveInt, ValidationError

from fitcheck.sources.config_checks import check_config
from fitcheck.spec.base import Spec
from fitcheck.spec.errors import FitcheckError, describe_invalid
from fitcheck.spec.job import MAX_SEQ_LEN, Job
from fitcheck.spec.model import Model

FROM_FIGURES = "the run file's architecture figures"
_SAME_NAMES = ("batch_size", "seq_len", "precision", "double_quant", "optimizer", "grad_checkpoint", "attn_impl")


class _Architecture(Spec):
    """The file's `model_config` block."""

    num_params: PositiveInt
    hidden_size: PositiveInt
    num_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_kv_heads: PositiveInt
    intermediate_size: PositiveInt
    vocab_size: PositiveInt
    head_dim: PositiveInt | None = None
    tie_word_embeddings: bool | None = None


def job_of(run: dict[str, Any]) -> Job:
    missing = [key for key in ("batch_size", "seq_len", "precision") if key not in run]
    if missing:
        raise FitcheckError(f"it has no job, and run.{missing[0]} is missing. Measure again.")
    rank, targets = run.get("lora_rank"), run.get("lora_targets")
    if isinstance(targets, list):
        targets = ",".join(map(str, targets))
    pinned = (str(run.get("kernel")).lower(), str(run.get("attn_impl")).lower()) == ("flash", "sdpa")
    return Job.of(
        **{key: run.get(key) for key in _SAME_NAMES},
        quant=run.get("quantization"),
        no_lora=not rank,
        lora_r=rank or None,
        lora_targets=targets if rank else None,
        sdpa_backend="efficient" if pinned else None,
    )


def model_of(model_id: str, figures: dict[str, Any]) -> Model:
    """The figures name no model type. It is the dense decoder that has exactly their count of parameters."""
    try:
        shape = _Architecture.model_validate(figures)
    except ValidationError as error:
        raise FitcheckError(f"in its architecture figures, {describe_invalid(error)}.") from None
    head_dim = shape.head_dim or shape.hidden_size // shape.num_attention_heads
    counts = _parameter_counts(shape, head_dim)
    model_type = next((name for name, count in counts.items() if count == shape.num_params), None)
    if model_type is None:
        raise FitcheckError(f"its architecture figures are not those of a {' or '.join(counts)} decoder.")
    config = shape.model_dump(include={"hidden_size", "num_attention_heads", "intermediate_size", "vocab_size"}) | {
        "model_type": model_type,
        "num_hidden_layers": shape.num_layers,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": bool(shape.tie_word_embeddings),
        "max_position_embeddings": MAX_SEQ_LEN,  # Rotary positions take no memory, and the run had its length.
    }
    check_config(config, "its model_config")
    return Model(id=model_id, origin=FROM_FIGURES, config=config)


def _parameter_counts(shape: _Architecture, head_dim: int) -> dict[str, int]:
    """Qwen2 adds biases to Llama's q, k and v, and Qwen3 a norm to q and k."""
    hidden, queries, keys = shape.hidden_size, shape.num_attention_heads * head_dim, shape.num_kv_heads * head_dim
    layer = hidden * (2 * queries + 2 * keys + 3 * shape.intermediate_size + 2)
    embeddings = shape.vocab_size * hidden * (1 if shape.tie_word_embeddings else 2)
    extras = {"llama": 0, "qwen2": queries + 2 * keys, "qwen3": 2 * head_dim}
    return {name: embeddings + hidden + shape.num_layers * (layer + extra) for name, extra in extras.items()}
