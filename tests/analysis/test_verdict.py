import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from support import estimate

from fitcheck.analysis.estimate.verdict import Margins, judge
from fitcheck.replay.tape import Allocation, Mark, Tape
from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.base import MIB

MODEL = tiny.model(vocab_size=128_000)


def tape(sizes_mib, events):
    marks = [Mark(0, "loaded"), Mark(0, "step"), Mark(0, "forward")]
    return Tape([Allocation(size * MIB) for size in sizes_mib], events, marks)


@pytest.mark.parametrize(("capacity", "verdict"), [(1111, "fits"), (1105, "tight"), (1095, "tight"), (1089, "oom")])
def test_the_band_decides(capacity, verdict):
    margins = Margins(100 * MIB, 10 * MIB, 0, 0)
    assert judge(tape([1000], [0]), AllocConf(), capacity * MIB, margins).verdict == verdict


def test_a_job_can_fit_in_less_than_it_reserves_on_a_roomy_card():
    judged = judge(tape([600, 800], [0, ~0, 1]), AllocConf(), 1000 * MIB, Margins(0, 0, 0, 0))
    assert (judged.verdict, judged.reserved_bytes, judged.replay.retries) == ("fits", 800 * MIB, 1)


def test_fragmentation_alone_can_be_what_does_not_fit():
    pinned = tape([600, 2, 800], [0, ~0, 1, 2])
    confs = (AllocConf(), AllocConf(expandable_segments=True))
    assert [judge(pinned, conf, 1000 * MIB, Margins(0, 0, 0, 0)).verdict for conf in confs] == ["oom", "fits"]


def test_a_tape_needs_no_marks():
    judged = judge(Tape([Allocation(600 * MIB)], [0]), AllocConf(), 1000 * MIB, Margins(0, 0, 0, 0))
    assert (judged.verdict, judged.reserved_bytes) == ("fits", 600 * MIB)


@pytest.mark.parametrize(("release", "reserved"), [((2, 11), 200), ((2, 13), 300)])
def test_the_figure_follows_the_release_and_the_band_keeps_both_orders(release, reserved):
    """The 20 MiB goes into one of two equal holes. Only if it spares the older segment is that whole for the last."""
    ties = tape([100, 100, 50, 50, 50, 50, 20, 100], [0, 1, ~0, 2, 3, ~1, 4, 5, ~3, ~5, 6, ~2, 7])
    judged = judge(ties, AllocConf(torch_version=release), 1000 * MIB, Margins(0, 0, 0, 0))
    assert (judged.low_bytes, judged.reserved_bytes, judged.high_bytes) == (200 * MIB, reserved * MIB, 300 * MIB)


@pytest.mark.parametrize(("sizes", "verdict"), [([480], "fits"), ([470, 25], "oom")])
def test_a_memory_fraction_counts_a_whole_segment_even_if_less_is_mapped(sizes, verdict):
    conf = AllocConf.parse("per_process_memory_fraction:0.5,expandable_segments:True")
    assert judge(tape(sizes, list(range(len(sizes)))), conf, 1000 * MIB, Margins(0, 0, 0, 0)).verdict == verdict


@given(st.integers(1, 6000))
def test_on_any_card_the_figures_agree_with_the_verdict(capacity):
    answer = estimate(MODEL, seq_len=2048, vram_mib=capacity)
    it = answer.predicted
    assert sum(it.components().values()) == pytest.approx(it.total_mib) == it.process_mib
    assert it.peak_allocated_mib == max(it.peak_forward_mib, it.peak_backward_mib, it.peak_optimizer_mib)
    assert it.process_low_mib <= it.process_mib <= it.process_high_mib
    assert (answer.verdict == "fits") == (it.process_high_mib <= capacity)
    assert (answer.verdict == "oom") == (it.process_low_mib > capacity)
