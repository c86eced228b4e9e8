import itertools
import random

import pytest
import torch
from torch import nn

import fitcheck
from fitcheck.analysis.attribution import solvers
from fitcheck.measure.probes import CpuProbe


def chain(seed):
    draw = random.Random(seed)
    blocks = []
    for at in range(draw.randint(1, 10)):
        keeps, base = draw.randint(2, 50), draw.randint(0, 20)
        stored = solvers.Mode(keeps, base + keeps + draw.randint(0, 30))
        again = solvers.Mode(draw.randint(1, keeps), stored.peak + draw.randint(0, 10))
        blocks.append(solvers.Block(str(at), stored, again, draw.randint(1, 20)))
    return blocks, draw.randint(40, 90 + 20 * len(blocks))


def peak_and_cost(blocks, choice):
    modes = [block.checkpointed if chosen else block.stored for block, chosen in zip(blocks, choice, strict=True)]
    peak = max(sum(it.keeps for it in modes[:at]) + mode.peak for at, mode in enumerate(modes))
    return peak, sum(block.forward_seconds for block in itertools.compress(blocks, choice))


@pytest.mark.parametrize("seed", range(60))
def test_the_checkpoint_solver_equals_brute_force(seed):
    blocks, budget = chain(seed)
    every = [peak_and_cost(blocks, choice) for choice in itertools.product((False, True), repeat=len(blocks))]
    best = min((cost for peak, cost in every if peak <= budget), default=None)
    choice = solvers.least_recomputation(blocks, budget)
    assert (choice is None) == (best is None)
    if choice:
        peak, cost = peak_and_cost(blocks, choice)
        assert (peak <= budget, cost) == (True, best)


@pytest.mark.parametrize("seed", range(20))
def test_the_stage_solver_equals_brute_force(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 30) for _ in range(draw.randint(4, 10))]
    stages = draw.randint(1, 4)

    def cost(stage, blocks):
        return (stages - stage) * sum(sizes[at] for at in blocks)

    def worst(cuts):
        return max(itertools.starmap(cost, enumerate(cuts)))

    edges = ((0, *inner, len(sizes)) for inner in itertools.combinations(range(1, len(sizes)), stages - 1))
    found = solvers.balanced_stages(len(sizes), stages, cost)
    assert [at for cut in found for at in cut] == list(range(len(sizes)))
    assert worst(found) == min(worst(list(itertools.starmap(range, itertools.pairwise(it)))) for it in edges)


def uneven_model():
    torch.manual_seed(0)
    widths = (256, 1024, 512, 2048, 256, 1024, 512, 768)
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 64)) for width in widths))


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step(inputs):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def run_for_real(code):
    probe = CpuProbe()
    with probe.watching():
        model, inputs = uneven_model(), torch.randn(4096, 64)
        exec(code, {"model": model})
        sgd(model)(inputs)
        return probe.read().peak_allocated / 2**20, [it.grad for it in model.parameters()]


def test_the_printed_code_keeps_a_real_run_under_the_budget_with_the_same_gradients():
    settings = {"iteration": sgd, "gpu": "a100-80", "largest_batch": False}
    choice = fitcheck.profile(uneven_model(), torch.randn(4096, 64), checkpoint_budget=160, **settings).checkpointing
    (before, gradients), (after, recomputed) = run_for_real(""), run_for_real(choice.code)
    assert after <= 160 < before
    assert 0 < len(choice.blocks) < 8
    assert all(map(torch.equal, gradients, recomputed))


def test_a_budget_that_cannot_be_met_is_said_so():
    result = fitcheck.profile(uneven_model(), torch.randn(4096, 64), checkpoint_budget=10, largest_batch=False)
    assert result.checkpointing.blocks is None


def test_equal_blocks_split_evenly_and_the_first_stage_holds_the_most():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))
    stages = fitcheck.profile(model, torch.randn(4096, 256), stages=3, largest_batch=False).stages
    assert [it.blocks for it in stages] == [4, 4, 4]
    assert stages[0].peak_mib > stages[1].peak_mib > stages[2].peak_mib
