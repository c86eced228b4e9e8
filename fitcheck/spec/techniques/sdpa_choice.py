"""Which kernel torch's scaled_dot_product_attention takes. The trace and the formula both ask here."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fitcheck.spec.errors import Unsupported
from fitcheck.spec.target import Target

BACKENDS = ("flash", "efficient", "math", "cudnn")
"""In the order that torch tries them, except where it prefers cuDNN."""


class AttentionCall(NamedTuple):
    """What the choice depends on."""

    dtype: str
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    queries: int
    keys: int
    masked: bool = False
    learns_mask: bool = False
    dropout: float = 0
    enable_gqa: bool = True
    query_needs_grad: bool = True
    trains: bool = True
    """Autograd is on, and some input needs a gradient."""
    same_batch: bool = True
    usual_layout: bool = True
    """Batch, head, token and feature, with the features adjacent in memory."""

    @property
    def half(self) -> bool:
        return self.dtype != "fp32"

    @property
    def grouped(self) -> bool:
        return self.heads != self.kv_heads


class Obstacle(NamedTuple):
    reason: str
    cured_by_repeating_keys: bool = False


def choose_backend(
    target: Target, call: AttentionCall, enabled: Collection[str] = BACKENDS
) -> tuple[str, dict[str, Obstacle]]:
    """The first enabled backend that can run, and why the earlier ones could not."""
    order = ("cudnn", *BACKENDS[:-1]) if target.prefers_cudnn else BACKENDS
    passed_over: dict[str, Obstacle] = {}
    for backend in order:
        if backend not in enabled:
            continue
        found = obstacle(backend, target, call)
        if found is None:
            return backend, passed_over
        passed_over[backend] = found
    backend, found = next(iter(passed_over.items()))
    raise Unsupported(f"SDPA's {backend} backend cannot run this job: {found.reason}. Use --sdpa-backend auto.")


def obstacle(backend: str, target: Target, call: AttentionCall) -> Obstacle | None:
    """Why a backend cannot take this call, or None if it can."""
    if backend == "math":
        return None
    if not call.usual_layout:
        return Obstacle("the inputs are not laid out as batch, head, token, feature")
    broadcasts = call.enable_gqa or (call.kv_heads == 1 and target.torch_version >= (2, 14))
    if not call.same_batch or (call.grouped and not broadcasts):
        return Obstacle("it does not broadcast over heads or the batch")
    if not target.on_gpu:
        cannot = backend != "flash" or call.dropout or call.head_size != call.value_size or call.learns_mask
        return Obstacle("the CPU kernel cannot") if cannot else None
    if backend == "efficient" and call.grouped and not target.efficient_gqa:
        return Obstacle("it has no grouped-query attention", cured_by_repeating_keys=True)
    reasons = {"efficient": _against_efficient, "flash": _against_flash, "cudnn": _against_cudnn}[backend]
    return next(map(Obstacle, reasons(target, call)), None)


def _against_efficient(target: Target, call: AttentionCall) -> Iterator[str]:
    ampere = target.capability >= (8, 0)
    if call.dtype == "bf16" and not ampere:
        yield "it needs Ampere for bf16"
    alignment = 4 if ampere else 1
    if call.half and target.capability >= (7, 0):
        alignment = 8
    if call.head_size % alignment or call.value_size % alignment:
        yield f"it needs a head size divisible by {alignment}"


def _against_tensor_cores(target: Target, call: AttentionCall) -> Iterator[str]:
    if target.capability < (8, 0):
        yield "it needs Ampere or newer"
    if not call.half:
        yield "it needs 16-bit inputs"


def _against_flash(target: Target, call: AttentionCall) -> Iterator[str]:
    yield from _against_tensor_cores(target, call)
    if call.masked:
        yield "it takes no mask"
    if call.head_size != call.value_size or call.head_size > 256:
        yield "it needs equal head sizes, up to 256"
    short_of_shared_memory = target.capability in ((8, 6), (8, 9), (12, 0)) and call.query_needs_grad
    if short_of_shared_memory and call.head_size > 192 and (call.head_size <= 224 or call.dropout > 0):
        yield "this card cannot train that head size"


def _against_cudnn(target: Target, call: AttentionCall) -> Iterator[str]:
    yield from _against_tensor_cores(target, call)
    decodes = call.queries == 1
    if target.kind == "rocm":
        yield "it is NVIDIA's"
    if call.head_size % 8 or call.value_size % 8:
        yield "it needs head sizes divisible by 8"
    if not _cudnn_takes_heads(target, call):
        yield "it has no kernel for heads that wide"
    if target.torch_version >= (2, 10) and (16 * call.dropout) % 1:
        yield "it needs dropout in sixteenths"
    if decodes and call.dropout > 0:
        yield "it does not decode with dropout"
    if decodes and target.torch_version >= (2, 14) and target.capability[0] == 10:
        yield "it does not decode on this card"
    if call.learns_mask:
        yield "it cannot learn a mask"
    if call.keys == 1:
        yield "it needs more than one token"


def _cudnn_takes_heads(target: Target, call: AttentionCall) -> bool:
    """Heads wider than 128 need Hopper or the B200, and then the sizes on offer depend on the release."""
    sizes, generation = (call.head_size, call.value_size), target.capability[0]
    if max(sizes) <= 128:
        return True
    if max(sizes) > 256 or generation not in (9, 10):
        return False
    if target.torch_version >= (2, 14):
        return not call.trains or sizes in ((192, 128), (256, 256))
    return generation == 9 or sizes == (192, 128)
