import pytest
import tiny

from fitcheck.analysis.estimate import neighbours, tapes
from fitcheck.spec.job import Job
from fitcheck.spec.target import Target

AMPERE = Target("cuda", (8, 0))


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("mistral", {"sliding_window": 1024})])
def test_after_one_question_the_usual_sizes_need_no_trace(family, shape, empty_cache, monkeypatch):
    model, job = tiny.model(family, num_hidden_layers=1, **shape), Job.of(seq_len=512)
    nearby = neighbours.Neighbours()
    monkeypatch.setattr(tapes, "listeners", [nearby.note])
    tapes.get_tape(model, job, AMPERE)
    nearby.trace()
    traced = tapes.get_tape(model, job.but(seq_len=2048), AMPERE, use_cache=False)
    monkeypatch.delattr(tapes.Family, "trace")
    assert tapes.get_tape(model, job.but(seq_len=2048), AMPERE).allocations == traced.allocations
    for size in ({"seq_len": 256}, {"seq_len": 384}, {"seq_len": 3072}, {"batch_size": 2}, {"batch_size": 12}):
        assert len(tapes.get_tape(model, job.but(**size), AMPERE).events) > 0
