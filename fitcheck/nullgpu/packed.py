"""The entries of a checkpoint that is already quantized, worked out from its config."""

import json
import math
from typing import Any

import torch

from ..spec.errors import Unsupported
from .checkpoint_entry import Entry

# bitsandbytes gives a scale to each 64 weights, and with double quantization one to each 256 of those scales.
_BLOCK, _NESTED_BLOCK = 64, 256


def pack(model: Any, entries: dict[str, Entry], quantization: dict[str, Any]) -> dict[str, Entry]:
    if quantization.get("load_in_4bit"):
        parts_of = _four_bit
    elif quantization.get("load_in_8bit"):
        parts_of = _eight_bit
    elif quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size"):
        parts_of = _fp8_blocks
    else:
        raise Unsupported(
            f'a checkpoint quantized with "{quantization.get("quant_method")}" cannot be made from its config alone. '
            "Give `fitcheck run` its Hub id with the network on, or the folder with its weights."
        )
    skipped = quantization.get("llm_int8_skip_modules") or quantization.get("modules_to_not_convert") or ()
    head = model.get_output_embeddings()
    packed = dict(entries)
    for name, module in model.named_modules():
        is_skipped = module is head or any(f".{pattern}." in f".{name}." for pattern in skipped)
        if isinstance(module, torch.nn.Linear) and not is_skipped:
            parts = parts_of(entries[f"{name}.weight"], quantization)
            packed.update({f"{name}.{leaf}": entry for leaf, entry in parts.items()})
    return packed


def _four_bit(weight: Entry, quantization: dict[str, Any]) -> dict[str, Entry]:
    count, kind = math.prod(weight.shape), quantization.get("bnb_4bit_quant_type", "fp4")
    blocks = math.ceil(count / _BLOCK)
    state = {"quant_type": kind, "blocksize": _BLOCK, "dtype": str(weight.dtype)[6:], "shape": weight.shape}
    parts = {
        "weight": Entry(torch.uint8, (math.ceil(count / 2), 1)),
        "weight.absmax": Entry(torch.float32, (blocks,)),
        "weight.quant_map": Entry(torch.float32, (16,)),
    }
    if quantization.get("bnb_4bit_use_double_quant"):
        state |= {"nested_blocksize": _NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": 0.0}
        parts |= {
            "weight.absmax": Entry(torch.uint8, (blocks,)),
            "weight.nested_absmax": Entry(torch.float32, (math.ceil(blocks / _NESTED_BLOCK),)),
            "weight.nested_quant_map": Entry(torch.float32, (256,)),
        }
    text = json.dumps(state).encode()
    return parts | {f"weight.quant_state.bitsandbytes__{kind}": Entry(torch.uint8, (len(text),), text)}


def _eight_bit(weight: Entry, quantization: dict[str, Any]) -> dict[str, Entry]:
    return {
        "weight": Entry(torch.int8, weight.shape),
        "SCB": Entry(torch.float32, weight.shape[:1]),
        "weight_format": Entry(torch.uint8, ()),
    }


def _fp8_blocks(weight: Entry, quantization: dict[str, Any]) -> dict[str, Entry]:
    sizes = zip(weight.shape, quantization["weight_block_size"], strict=True)
    scales = tuple(math.ceil(size / block) for size, block in sizes)
    return {"weight": Entry(torch.float8_e4m3fn, weight.shape), "weight_scale_inv": Entry(torch.float32, scales)}
