import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from support import estimate

from fitcheck.sources import cache
from fitcheck.sources.files import write_atomically
from fitcheck.spec.errors import FitcheckError

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize("damage", [lambda raw: raw[: len(raw) // 2], lambda raw: b"", lambda raw: raw[:-9] + b"x" * 9])
def test_damage_is_a_miss(damage, empty_cache):
    before = estimate(tiny.model())
    for file in empty_cache.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert estimate(tiny.model()) == before


def test_a_cache_that_cannot_be_written_costs_nothing(empty_cache):
    empty_cache.write_text("a file where the folder belongs")
    assert estimate(tiny.model()).verdict == "fits"


def test_the_least_recently_used_entries_go(monkeypatch, empty_cache):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    keys = {name: cache.key_of(name) for name in "abcd"}
    for age, name in enumerate("abc"):
        cache.write(keys[name], name)
        os.utime(next(empty_cache.glob(f"{keys[name]}.*")), (age, age))
    cache.read(keys["a"])
    cache.write(keys["d"], "d")
    assert [cache.read(key) for key in keys.values()] == ["a", None, "c", "d"]


def test_only_its_own_files_go(monkeypatch, empty_cache):
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    key = cache.key_of("job")
    strangers = {"train.json.zst", "train.json.z", ".train.json.z.0123456789ab.tmp", f"{key}.json.z.bak"}
    empty_cache.mkdir()
    for name in (*strangers, f"{key}-1-2048.json.z", f".{key}.json.z.0123456789ab.tmp"):
        (empty_cache / name).write_text("data")
    cache.write(key, 1)
    assert {file.name for file in empty_cache.iterdir()} == strangers


def test_readers_never_see_half_a_write():
    def write_and_read(number):
        cache.write("key", [number] * 5000)
        return cache.read("key")

    with ThreadPoolExecutor(20) as pool:
        assert all(len(value) == 5000 and len(set(value)) == 1 for value in pool.map(write_and_read, range(100)))


def test_another_library_version_has_other_keys(monkeypatch):
    before = cache.key_of("job")
    monkeypatch.setattr(cache, "library_versions", lambda: {"torch": "99"})
    monkeypatch.setattr(cache, "_installation", cache._installation.__wrapped__)
    assert cache.key_of("job") != before


def test_no_cache_writes_nothing(cli, tmp_path, empty_cache):
    assert cli("estimate", tiny.saved(tmp_path), "--no-cache --seq-len 64").code == 0
    assert not empty_cache.exists()


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def run_out_of_space(path, raw):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", run_out_of_space)
    with pytest.raises(FitcheckError, match="No space left"):
        write_atomically(tmp_path / "run.json", "new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"run.json": "old"}
