"""The autocast policy against torch's own, on fake CUDA tensors."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from fitcheck.spec.target import Target
from fitcheck.trace.autocast import CUDA_POLICY
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.session import recording

UNARY = "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan prod sum sqrt tanh sigmoid mean"
BINARY = "matmul mm pow atan2 add mul dist cdist cosine_similarity tensordot"
LOSSES = "l1_loss smooth_l1_loss huber_loss mse_loss soft_margin_loss binary_cross_entropy_with_logits linear"
CALLS = {
    **{name: lambda a, _, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{name: getattr(functional, name) for name in LOSSES.split()},
    **{
        name: lambda a, _, name=name: getattr(torch, name)(a, 1)
        for name in ("softmax", "log_softmax", "cumsum", "cumprod", "logsumexp")
    },
    **{name: lambda a, b, name=name: getattr(torch, name)(a, a, b) for name in ("addmm", "addcmul", "addcdiv")},
    **{name: lambda a, _, name=name: getattr(functional, name)(a) for name in ("softplus", "silu", "gelu")},
    "bmm": lambda a, b: torch.bmm(a.unsqueeze(0), b.unsqueeze(0)),
    "einsum": lambda a, b: torch.einsum("ij,jk->ik", a, b),
    "conv1d": lambda a, b: functional.conv1d(a.unsqueeze(0), b.unsqueeze(2)),
    "conv2d": lambda a, b: functional.conv2d(a.view(1, 8, 2, 4), b.view(8, 8, 1, 1)),
    "layer_norm": lambda a, _: functional.layer_norm(a, (8,)),
    "rms_norm": lambda a, _: functional.rms_norm(a, (8,)),
    "group_norm": lambda a, _: functional.group_norm(a, 2),
    "vector_norm": lambda a, _: torch.linalg.vector_norm(a),
    "normalize": lambda a, _: functional.normalize(a),
    "interpolate": lambda a, _: functional.interpolate(a.view(1, 1, 8, 8), scale_factor=2),
    "cross_entropy": lambda a, _: functional.cross_entropy(a, a.new_zeros(8, dtype=torch.long)),
    "cat": lambda a, b: torch.cat([a, b]),
}


@contextmanager
def cuda_autocast(dtype):
    """torch.autocast switches itself off on a machine with no GPU; the dispatcher's state does not."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def result_dtypes(device, half):
    return {
        (name, first, second): call(*(torch.empty(8, 8, dtype=it, device=device) for it in (first, second))).dtype
        for name, call in CALLS.items()
        for first, second in ((half, half), (half, torch.float32), (torch.float32, torch.float32))
    }


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_result_has_the_dtype_that_cuda_gives(half):
    with FakeTensorMode(), cuda_autocast(half):
        expected = result_dtypes("cuda", half)
    with recording(Recorder(Target("cuda", (8, 0))), []), torch.autocast("cuda", half):
        traced = result_dtypes("meta", half)
    assert traced == expected


def test_the_policy_lists_the_operators_that_torch_registers():
    registered = {
        name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    }
    listed = {name for names in CUDA_POLICY.values() for name in names.split()}
    assert listed - registered <= {"rms_norm", "linalg_matrix_sqrth"}  # Which older releases lack.
    # The rest are private, raise, or reach a listed operator by the time that they are dispatched.
    rest = {
        name for name in registered - listed if not name.startswith(("_", "cudnn", "miopen", "norm.", "torchvision"))
    }
    assert rest <= {"binary_cross_entropy"} | {
        name for name in rest if name.endswith(("Dimname", "dimname", "DimnameList"))
    }


def test_a_trained_weight_is_cast_once_for_each_region():
    recorder = Recorder(Target("cuda", (8, 0)))
    with recording(recorder, []):
        weight, rows = torch.empty(64, 32, device="meta", requires_grad=True), torch.empty(4, 32, device="meta")
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                functional.linear(rows, weight), functional.linear(rows, weight)
    assert sum((it.shape, it.dtype) == ((64, 32), torch.bfloat16) for it in recorder.ledger.recorded) == 2
