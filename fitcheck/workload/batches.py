"""A batch of random inputs for each task, made on the host."""

import inspect
from typing import Any

import torch

from fitcheck.spec.arithmetic import ceil_div
from fitcheck.spec.errors import Unsupported
from fitcheck.workload import images
from fitcheck.workload.blueprint import Blueprint

Batch = dict[str, torch.Tensor]
_PACKED_SEQUENCES = 4
"""In each row. Any number above one makes transformers treat the row as packed."""


def make_batch(blueprint: Blueprint, model: Any, rows: int, notes: list[str]) -> Batch:
    job, config, task = blueprint.job, blueprint.config, blueprint.task
    if job.images and task != "image-text":
        raise Unsupported(f"{config.model_type} takes no images beside its text. Drop --images.")
    if task == "image-classification":
        return {"pixel_values": images.fixed_pixels(config, job, rows), "labels": _classes(config, rows)}
    ids = _token_ids(config, rows, job.seq_len)
    if task == "speech-seq2seq":
        if not hasattr(config, "num_mel_bins"):
            raise Unsupported(f"fitcheck has no audio input for {config.model_type}. Try `fitcheck profile`.")
        frames = 2 * config.max_source_positions
        notes.append(f"Each sample is {frames} frames of audio; --seq-len counts the transcript's tokens.")
        return {"input_features": torch.rand(rows, config.num_mel_bins, frames), "labels": ids}

    batch = {"input_ids": ids, "labels": ids}
    if task == "seq2seq":
        notes.append("Source and target are both --seq-len tokens long.")
    elif task == "sequence-classification":
        batch["labels"] = _classes(config, rows)
    elif task == "token-classification":
        batch["labels"] = _classes(config, rows, job.seq_len)
    accepted = inspect.signature(type(model).forward).parameters
    if job.images:
        batch |= images.add_images(config, job, ids, accepted, notes)
    if task == "image-text":
        for name in accepted.keys() & {"token_type_ids", "mm_token_type_ids"}:
            batch[name] = (ids == getattr(config, "image_token_id", -1)).long()
    if job.packing:
        batch["position_ids"] = (torch.arange(job.seq_len) % ceil_div(job.seq_len, _PACKED_SEQUENCES)).repeat(rows, 1)
    elif job.padded or job.loop_entry.under_trainer:  # A collator always adds the mask.
        batch["attention_mask"] = torch.ones_like(ids)
        if job.padded and job.seq_len > 1:
            batch["attention_mask"][-1, -1] = 0
    return batch


def to_device(batch: Batch, device: torch.device, dtype: torch.dtype, share: bool = False) -> Batch:
    """With `share`, ids that are also the labels stay one tensor."""
    moved: dict[object, torch.Tensor] = {}
    for name, tensor in batch.items():
        key = id(tensor) if share else name
        if key not in moved:
            moved[key] = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
    return {name: moved[id(tensor) if share else name] for name, tensor in batch.items()}


def _token_ids(config: Any, rows: int, length: int) -> torch.Tensor:
    """Ordinary tokens only: a special one could be read as padding or as an image."""
    text = config.get_text_config()
    special = {
        value
        for part in (config, text)
        for name, value in vars(part).items()
        if "token_i" in name and isinstance(value, int)
    }
    ordinary = torch.tensor(
        [token for token in range(min(getattr(text, "vocab_size", 64), 1000)) if token not in special]
    )
    return ordinary[torch.randint(len(ordinary), (rows, length))]


def _classes(config: Any, *shape: int) -> torch.Tensor:
    return torch.randint(config.num_labels, shape)
