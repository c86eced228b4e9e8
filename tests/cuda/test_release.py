"""What `Target` says of the installed release of torch, against that torch."""

import pytest
import torch
import twin
from torch.nn.attention import SDPBackend

from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.versions import torch_release
from fitcheck.spec.target import Target


def kept_by(call):
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.memory_allocated() - before


def workspaces_and_choice():
    matrix, bias, heads = (
        torch.empty(shape, dtype=torch.half, device="cuda") for shape in ((64, 64), (64,), (2, 4, 128, 64))
    )
    return (
        kept_by(lambda: matrix @ matrix),
        kept_by(lambda: torch.nn.functional.linear(matrix, matrix, bias)),
        torch._fused_sdp_choice(heads, heads, heads) == SDPBackend.CUDNN_ATTENTION.value,
    )


@pytest.mark.parametrize("gpu", [*twin.CARDS.values(), "b200"])
def test_workspaces_and_the_place_of_cudnn(gpu):
    target = Target.of(find_gpu(gpu), torch_release())
    expected = target.workspace_bytes, target.lt_workspace_bytes, target.prefers_cudnn
    assert twin.on_null_gpu(workspaces_and_choice, gpu) == expected
