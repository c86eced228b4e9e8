"""Image inputs, in the layout that the model's forward asks for."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fitcheck.spec.errors import FitcheckError, Unsupported
from fitcheck.spec.job import Job

Inputs = dict[str, torch.Tensor]
_DEFAULT_SIZE = (448, 448)
"""For a model that takes any size. It is the size that InternVL and the first Qwen-VL fix."""


def _side(value: Any) -> int:
    return int(value[0] if isinstance(value, list | tuple) else value)


def fixed_pixels(vision: Any, job: Job, count: int) -> torch.Tensor:
    """A model with a size of its own gets its images resized to it."""
    size = getattr(vision, "image_size", None)
    width, height = (_side(size),) * 2 if size else job.image_pixels or (224, 224)
    return torch.rand(count, getattr(vision, "num_channels", 3), height, width)


def add_images(config: Any, job: Job, ids: torch.Tensor, accepted: Mapping[str, Any], notes: list[str]) -> Inputs:
    """The image tensors of a batch. Their placeholder tokens are written into `ids`."""
    vision = getattr(config, "vision_config", None)
    if vision is None or not hasattr(vision, "patch_size"):
        raise Unsupported(f"fitcheck has no image input for {config.model_type}. Drop --images for a text-only answer.")
    layouts = {"image_grid_thw": _patch_rows, "aspect_ratio_ids": _tiles, "image_position_ids": _padded_patches}
    layout = next((make for name, make in layouts.items() if name in accepted), _whole_images)
    inputs, tokens = layout(config, job, len(ids))
    if job.images * (tokens + 1) > job.seq_len:
        raise FitcheckError(
            f"the images take {job.images * (tokens + 1):,} tokens of each sequence. Raise --seq-len, "
            "which counts them."
        )
    for index in range(job.images):
        ids[:, index * (tokens + 1) + 1 : (index + 1) * (tokens + 1)] = config.image_token_id
    notes.append(
        f"Each image takes {tokens:,} of the sequence's tokens, "
        f"as pixel_values of {list(inputs['pixel_values'].shape)}."
    )
    return {name: tensor for name, tensor in inputs.items() if name in accepted}


def _patch_rows(config: Any, job: Job, rows: int) -> tuple[Inputs, int]:
    """Native resolution: one row for each patch."""
    vision, count = config.vision_config, rows * job.images
    patch, merge = _side(vision.patch_size), vision.spatial_merge_size
    across, down = (max(1, round(side / (patch * merge))) * merge for side in job.image_pixels or _DEFAULT_SIZE)
    width = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
    grid = torch.tensor([[1, down, across]] * count)
    return {"pixel_values": torch.rand(count * down * across, width), "image_grid_thw": grid}, down * across // merge**2


def _tiles(config: Any, job: Job, rows: int) -> tuple[Inputs, int]:
    """Cross-attention to tiles, which the processor pads to their largest number."""
    vision = config.vision_config
    shape = (rows, job.images, vision.max_num_tiles)
    return {
        "pixel_values": fixed_pixels(vision, job, math.prod(shape)).unflatten(0, shape),
        "aspect_ratio_ids": torch.ones(shape[:2], dtype=torch.long),
        "aspect_ratio_mask": torch.ones(shape, dtype=torch.long),
        "cross_attention_mask": torch.ones(rows, job.seq_len, *shape[1:], dtype=torch.long),
    }, 1


def _padded_patches(config: Any, job: Job, rows: int) -> tuple[Inputs, int]:
    """Images scaled to fill a budget of patches, each patch with its position."""
    vision, count = config.vision_config, rows * job.images
    pool, budget = vision.pooling_kernel_size, getattr(vision, "default_output_length", 280)
    width, height = job.image_pixels or _DEFAULT_SIZE
    across = min(budget, max(1, int(math.sqrt(budget * width / height))))
    down = min(budget // across, max(1, int(math.sqrt(budget * height / width))))
    positions = torch.full((budget * pool**2, 2), -1)
    used = torch.cartesian_prod(torch.arange(down * pool), torch.arange(across * pool)).flip(1)
    positions[: len(used)] = used
    pixels = torch.rand(count, len(positions), 3 * vision.patch_size**2)
    return {"pixel_values": pixels, "image_position_ids": positions.repeat(count, 1, 1)}, across * down


def _whole_images(config: Any, job: Job, rows: int) -> tuple[Inputs, int]:
    pixels = fixed_pixels(config.vision_config, job, rows * job.images)
    patches = (
        pixels.shape[-1] // _side(config.vision_config.patch_size) // getattr(config, "spatial_merge_size", 1)
    ) ** 2
    tokens = getattr(config, "mm_tokens_per_image", None) or getattr(config, "image_seq_length", None) or patches
    inputs = {"pixel_values": pixels}
    if hasattr(config.vision_config, "rope_parameters"):  # Without learned positions, a tower takes any size.
        inputs["image_sizes"] = torch.tensor([pixels.shape[-2:]] * len(pixels))
    return inputs, tokens
