"""The search of `run --largest`, on made-up commands whose boundary is known."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from fitcheck.analysis.command.largest import search
from fitcheck.spec.estimate import Verdict

CAPACITY = 24_000


def answer(need):
    predicted = SimpleNamespace(
        peak_allocated_mib=need,
        after_load_allocated_mib=0,
        context_mib=500,
        process_mib=need + 500,
        process_high_mib=1.03 * need + 500,
    )
    verdict = Verdict.FITS if predicted.process_high_mib <= CAPACITY else Verdict.OOM
    return SimpleNamespace(verdict=verdict, predicted=predicted, gpu=SimpleNamespace(capacity_mib=CAPACITY))


@given(
    st.integers(0, 30_000), st.integers(0, 3000), st.sampled_from([0, 0, 1, 20]), st.integers(1, 8), st.integers(0, 200)
)
def test_it_finds_and_confirms_the_boundary(fixed, each, square, low, more):
    def need(number):
        return fixed + each * number + square * number**2

    numbers = range(low, low + more + 1)
    found = search(["train", "--size={}"], numbers, lambda words, _: answer(need(int(words[1][7:])))).largest
    expected = max((number for number in numbers if answer(need(number)).verdict is Verdict.FITS), default=None)
    tried = {trial.number for trial in found.trials}
    assert found.number == expected
    assert expected in (None, numbers[-1]) or expected + 1 in tried
    assert len(tried) <= (8 if not square else 12)
