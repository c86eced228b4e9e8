import csv
import io

import pytest

from fitcheck.profiling import timing
from fitcheck.sources.calibrations import find_calibration


def test_rates_follow_from_the_work_and_the_time(cli):
    rows = list(csv.DictReader(io.StringIO(cli("bench --quick --device cpu --ops matmul --dtypes fp32 --csv").out)))
    forward, backward = (float(row["tflops"]) * 1e12 * float(row["seconds"]) for row in rows[:2])
    assert (forward, backward) == pytest.approx((2 * 512**3, 4 * 512**3))
    assert float(rows[0]["flops_per_byte"]) == pytest.approx(2 * 512**3 / (3 * 512**2 * 4))


def test_saved_rates_are_the_ones_reported(cli):
    answer = cli("bench --quick --device cpu --ops matmul,elementwise --dtypes fp32 --save --json").json
    assert find_calibration(None)[0].devices["cpu"].rates.model_dump() == answer["rates"]


def test_a_typo_gets_the_nearest_operator(cli):
    cli("bench --ops matmull").refused("Did you mean matmul")


@pytest.mark.parametrize(("rounds", "expected"), [([9, 2, 1, 1.04, 7], (1.02, True)), ([1, 2, 4, 8, 16], (4, False))])
def test_rounds_repeat_until_two_agree(rounds, expected):
    assert timing.settle(iter(rounds).__next__, most_rounds=5) == expected
