"""Small results against the CPU's, and what is read where there is no result."""

import random

import pytest
import torch
from torch import nn
from twin import on_null_gpu

from fitcheck.nullgpu import reads

STEPS = [
    lambda x: x + 3,
    lambda x: x * x % 17,
    lambda x: x.cumsum(-1),
    lambda x: x.sort(descending=True).values,
    lambda x: torch.where(x > 5, x, -x),
    lambda x: (x / 2).floor().long(),
    lambda x: x.t().contiguous().view(x.shape),
    lambda x: x.masked_fill_(x % 3 == 0, 7),
    lambda x: x[x.sum(1).argsort(stable=True)],
    lambda x: torch.cat([x[2:], x[:2]]),
    lambda x: x + x[x > 4].sum() % 5,
    lambda x: x + len(x.unique()),
    lambda x: x + torch.bincount(x.abs().flatten() % 6, minlength=6),
    lambda x: nn.functional.pad(x[:, 1:], (0, 1), value=2),
    lambda x: (x.double() % 9 @ torch.eye(6, dtype=torch.double, device=x.device)).long(),
    lambda x: x.repeat_interleave(torch.tensor([2, 0, 1, 1], device=x.device), dim=0),
    lambda x: x.index_put_((torch.tensor([1], device=x.device),), x[0].clone(), accumulate=True),
]


def chains(device):
    results = []
    for seed in range(40):
        value = torch.arange(24, device=device).view(4, 6)
        for step in random.Random(seed).choices(STEPS, k=6):
            value = step(value)
        results.append(value.tolist())
    return results


def hollow(*shape):
    return torch.empty(256, 256, device="cuda").sum() * torch.empty(shape, device="cuda")


def with_reads(function):
    return on_null_gpu(lambda: (function(), reads.noted()))


def test_small_results_are_the_cpus_and_count_as_real():
    assert with_reads(lambda: chains("cuda")) == (chains("cpu"), [])


def test_work_on_the_cpu_is_unchanged():
    def work():
        half = torch.linspace(0, 1, 1 << 19).bfloat16()
        scaled = (half * 0.1 + 1) / 3
        return chains("cpu"), scaled.sum().item(), (torch.arange(5) * 0.5).dtype, torch.zeros(1 << 20).sum().item()

    assert with_reads(work) == (work(), [])


def test_a_loss_is_finite_and_the_line_that_read_it_is_named():
    def step():
        loss = hollow(64, 1000).log().mean()
        return bool(torch.isfinite(loss)), loss.item()

    values, (read,) = with_reads(step)
    assert values == (True, 1.0)
    assert read.line.endswith(f"test_values.py:{step.__code__.co_firstlineno + 2}")


def test_nothing_overflows():
    def step():
        weight = nn.Parameter(hollow(512, 512))
        optimizer, scaler = torch.optim.AdamW([weight]), torch.amp.GradScaler()
        scaler.scale(weight.sum()).backward()
        checks = weight.grad.isfinite().all().item(), weight.grad.isnan().any().item()
        scaler.step(optimizer)
        scaler.update()
        return checks, len(optimizer.state), scaler.get_scale()

    assert on_null_gpu(step) == ((True, False), 1, 65536)


@pytest.mark.parametrize(
    "route",
    [lambda scores: scores.topk(2).indices, lambda scores: scores.argsort()[:, :2], lambda scores: scores.argmax(-1)],
    ids=["topk", "argsort", "argmax"],
)
def test_tokens_are_routed_evenly(route):
    counts, noted = with_reads(lambda: torch.bincount(route(hollow(4096, 8).softmax(-1)).flatten()).tolist())
    assert len(counts) == 8
    assert len(set(counts)) == 1
    assert all(read.decides_sizes and "evenly" in read.given for read in noted)


@pytest.mark.parametrize("choose", [lambda logits: logits.argmax(-1), lambda logits: logits.softmax(-1).multinomial(1)])
def test_a_chosen_token_is_an_ordinary_one(choose):
    tokens, noted = with_reads(lambda: choose(hollow(4, 32000)).flatten().tolist())
    assert all(1000 < token < 31000 for token in tokens)
    assert "never ends early" in noted[-1].given


def test_an_unknown_mask_selects_everything():
    count, noted = with_reads(lambda: len((values := hollow(1000, 1000))[values > 0]))
    assert (count, noted[0].decides_sizes) == (1_000_000, True)


def test_memory_that_is_used_again_is_not_real_again():
    def reuse():
        address = torch.full((8,), 5, device="cuda").data_ptr()
        again = torch.empty(8, dtype=torch.long, device="cuda")
        return again.data_ptr() == address, again[0].item()

    (same_block, value), noted = with_reads(reuse)
    assert (same_block, value, len(noted)) == (True, 0, 1)


def test_what_triton_writes_is_not_real():
    def launch():
        from liger_kernel.ops.swiglu import swiglu_backward

        gate, up = torch.zeros(2, 8, device="cuda"), torch.zeros(2, 8, device="cuda")
        before = gate.sum().item(), reads.noted()
        swiglu_backward(gate, up, torch.ones(2, 8, device="cuda"))  # It writes the gradients over its inputs.
        return before, gate.sum().item()

    (before, after), noted = with_reads(launch)
    assert (before, after, len(noted)) == ((0, []), 1, 1)
