import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import older_run
from support import SHARED, needs_shared

from fitcheck.sources.runs import read_runs
from fitcheck.spec.errors import FitcheckError

RUN = older_run()
TEXT = json.dumps(RUN, indent=1)


@pytest.mark.parametrize(
    ("raw", "count"),
    [
        (TEXT.encode("utf-8-sig"), 1),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), 1),
        (f'Loading [1/2] {{x}}\n{{"level": "info"}}\n{TEXT}\ndone'.encode(), 1),
        (f"{json.dumps(RUN)}\n\n{json.dumps(RUN)}\n".encode(), 2),
        (json.dumps([RUN] * 3).encode(), 3),
        (json.dumps({"runs": [RUN] * 2}).encode(), 2),
    ],
    ids=["BOM", "PowerShell", "log lines", "JSON Lines", "list", "runs"],
)
def test_files_as_people_save_them(raw, count, tmp_path):
    (tmp_path / "run.JSON").write_bytes(raw)
    for pattern in (tmp_path, tmp_path / "r*"):
        runs, skipped = read_runs([pattern])
        assert ([run.file.measured.peak_allocated_mib for run in runs], skipped) == ([7405.81] * count, [])


def test_one_bad_file_among_fifty_is_named_and_skipped(tmp_path):
    for number in range(50):
        (tmp_path / f"{number}.json").write_text(TEXT[:-40] if number == 7 else TEXT)
    runs, (skipped,) = read_runs([tmp_path])
    assert len(runs) == 49
    assert "7.json is truncated" in skipped


def test_the_older_files_flash_kernel_under_sdpa_is_the_efficient_backend(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RUN | {"run": RUN["run"] | {"kernel": "flash", "attn_impl": "sdpa"}}))
    assert read_runs([tmp_path])[0][0].job.sdpa_backend == "efficient"


def test_a_file_cannot_allow_remote_code(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(RUN | {"job": {"trust_remote_code": True}}))
    assert not read_runs([tmp_path])[0][0].job.trust_remote_code


@needs_shared
def test_the_published_runs_open_whole():
    runs, skipped = read_runs([SHARED / "measurements" / "runs"])
    assert (len(runs), skipped) == (57, [])
    for run in runs:
        with open(run.source) as file:  # noqa: PTH123
            assert run.file.model_dump(exclude_unset=True) == json.load(file)


@given(st.integers(0, len(TEXT)), st.integers(0, 12), st.text('{}[]",:0-9enul \n', max_size=4))
def test_any_damage_is_read_or_refused(tmp_path_factory, at, length, inserted):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(TEXT[:at] + inserted + TEXT[at + length :])
    with suppress(FitcheckError):
        assert all(run.job.seq_len >= 1 for run in read_runs([path])[0])
