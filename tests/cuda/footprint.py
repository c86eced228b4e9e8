"""What a few lines of torch allocate: on the null GPU, by the allocator's own history, and on meta, by the tape."""

import gc
from typing import NamedTuple

import torch

from fitcheck.replay.allocator import MIN_BLOCK, round_up
from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.versions import torch_release
from fitcheck.spec.base import MIB
from fitcheck.spec.target import Target
from fitcheck.trace.kernels import bnb
from fitcheck.trace.recorder import Recorder
from fitcheck.trace.session import recording
from fitcheck.workload.libraries import quiet, without_collector


class Footprint(NamedTuple):
    events: list[int]
    """The bytes of each allocation, and negated, of each free."""
    answer: object
    """What the lines returned: plain values that they read from the device."""
    notes: object = None
    """What else a trace wrote down: the work done, the facts and the joins."""

    @property
    def peak_bytes(self):
        live = peak = 0
        for event in self.events:
            live += round_up(event, MIN_BLOCK) if event > 0 else -round_up(-event, MIN_BLOCK)
            peak = max(peak, live)
        return peak

    @property
    def large_allocations(self):
        """Each request for the allocator's large pool, in order, with the bytes that the pool then holds.

        A loop repeats such pairs, and a stand-in may cut it short, so each counts once.
        """
        live, found = 0, []
        for event in self.events:
            if abs(event) > MIB:
                live += event
                if event > 0:
                    found.append((event, live))
        return list(dict.fromkeys(found))


def on_cuda(lines):
    """Call it on the null GPU. Each call starts as a new process does, with no workspace."""
    gc.collect()
    gc.freeze()  # Or each later call would walk all the libraries' objects again.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    with quiet(), without_collector():
        answer = lines("cuda")
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    signs = {"alloc": 1, "free_requested": -1}
    return Footprint([signs[it["action"]] * it["size"] for it in history if it["action"] in signs], answer)


def traced(lines, gpu):
    recorder = Recorder(Target.of(find_gpu(gpu), torch_release()))
    recorder.ledger.mark("forward")
    with quiet(), bnb.without_a_driver(recorder), recording(recorder, []):
        answer = lines("meta")
    tape = recorder.ledger.close()
    allocations = ((event, tape.allocations[max(event, ~event)]) for event in tape.events)
    events = [it.nbytes if event >= 0 else -it.nbytes for event, it in allocations if it.stream >= 0 and it.nbytes]
    return Footprint(events, answer, (tape.ops, tape.facts, recorder.joins))


def backward(output):
    """With a dense gradient, as a later layer would send."""
    if recorder := Recorder.active():
        recorder.ledger.mark("backward")
    output.backward(torch.empty(output.shape, dtype=output.dtype, device=output.device))
