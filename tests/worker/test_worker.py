"""The client is always the real program. Where the worker fails it, it answers by formula, which needs no torch."""

import json
import os
import pty
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny

import fitcheck
from fitcheck.worker import client
from fitcheck.worker.protocol import socket_name

fcntl = pytest.importorskip("fcntl")
PYTHON = [sys.executable, "-P"]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def socket(tmp_path, monkeypatch):
    """In a folder whose path is longer than a socket's may be."""
    folder = tmp_path / ("cache" * 25)
    folder.mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "held.py").write_text("VERSION = 1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(Path(fitcheck.__file__).parents[1])]))
    monkeypatch.setenv("FITCHECK_CACHE_DIR", str(folder))
    monkeypatch.setenv("FITCHECK_WARM", "1")
    monkeypatch.chdir(tiny.saved(tmp_path / "model"))
    yield folder / socket_name()
    (folder / socket_name()).unlink(missing_ok=True)


@pytest.fixture
def start_stub(socket):
    started = []

    def start(idle_seconds=600):
        command = [*PYTHON, Path(__file__).with_name("stub_worker.py"), str(idle_seconds)]
        started.append(subprocess.Popen(command, cwd=socket.parent, **PIPES))
        assert started[-1].stdout.readline() == "listening\n"
        return started[-1]

    with Path(f"{socket}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # As if a real worker were starting, so that no client starts one.
        yield start
    for worker in started:
        worker.kill()
        worker.wait()


def asking(*options, **settings):
    return subprocess.Popen([*PYTHON, "-m", "fitcheck", "estimate", ".", "--json", *options], **PIPES | settings)


def answer(question):
    return question.communicate(timeout=300)[0], question.returncode


def is_cold(question):
    out, code = answer(question)
    return not out.startswith("warm") and (json.loads(out)["verdict"], code) == ("fits", 0)


def by_formula(*options, **settings):
    return asking("--engine", "formula", *options, **settings)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], **PIPES).stdout.strip()
    return state[:1] in ("", "Z")


def test_a_fork_takes_on_the_clients_folder_and_variables(start_stub, socket, tmp_path):
    start_stub()
    assert stat.S_IMODE(socket.stat().st_mode) == 0o600
    assert answer(by_formula()) == ("warm 1 model None\n", 3)
    elsewhere = by_formula(cwd=tmp_path / "site", env=os.environ | {"FITCHECK_GPUS": "mine"})
    assert answer(elsewhere) == ("warm 1 site mine\n", 3)


@pytest.mark.parametrize("change", ["a module", "a new release", "a variable"])
def test_a_stale_worker_does_not_answer_and_ends(change, start_stub, tmp_path, monkeypatch):
    (tmp_path / "site" / "held-1.dist-info").mkdir()
    worker = start_stub()
    if change == "a module":
        (tmp_path / "site" / "held.py").write_text("VERSION = 22")
    elif change == "a new release":
        (tmp_path / "site" / "held-1.dist-info").rename(tmp_path / "site" / "held-2.dist-info")
    else:
        monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    assert is_cold(by_formula())
    assert worker.wait(60) == 0


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_hung_worker_costs_no_answer(fate, start_stub):
    start_stub().send_signal(fate)
    assert is_cold(by_formula())


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fork_that_dies_or_hangs_in_mid_answer_leaves_one_whole_answer(fate, start_stub):
    start_stub()
    question = by_formula("--explain")
    fork = int(question.stderr.readline())
    os.kill(fork, fate)
    assert is_cold(question)
    wait_until(lambda: has_ended(fork))


@pytest.mark.parametrize(("fate", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_the_work_ends_with_the_client(fate, code, start_stub):
    start_stub()
    question = by_formula("--explain")
    fork = int(question.stderr.readline())
    question.send_signal(fate)
    assert answer(question)[1] == code
    wait_until(lambda: has_ended(fork))


def test_it_ends_when_idle_or_when_its_socket_is_removed(start_stub, socket):
    assert start_stub(idle_seconds=0.1).wait(60) == 0
    assert not socket.exists()
    worker = start_stub()
    socket.unlink()
    assert worker.wait(60) == 0


@pytest.mark.parametrize(
    ("line", "in_a_terminal", "variables", "wanted"),
    [
        ("estimate m", True, {}, True),
        ("estimate m", False, {}, False),
        ("estimate m", True, {"CI": "true"}, False),
        ("plan m", False, {"CI": "true", "FITCHECK_WARM": "1"}, True),
        ("estimate m", True, {"FITCHECK_WARM": "0"}, False),
        ("estimate m --trust-remote-code", True, {"FITCHECK_WARM": "1"}, False),
        ("estimate --recipe /dev/fd/63", True, {}, False),
        ("profile model.py", True, {}, False),
        ("run -- python train.py", True, {}, False),
    ],
)
def test_when_it_is_used(line, in_a_terminal, variables, wanted, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    reader, writer = pty.openpty() if in_a_terminal else os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert client.is_wanted(line.split()) == wanted


def test_the_real_worker_gives_twenty_questions_at_once_their_cold_answers(socket, tmp_path):
    assert is_cold(by_formula())
    wait_until(socket.exists)
    lengths = [32 * (1 + number % 4) for number in range(20)]
    only_the_client = "import sys; from fitcheck.worker import client; sys.exit(client.ask(sys.argv[1:]) != 0)"
    command = [*PYTHON, "-c", only_the_client, "estimate", ".", "--json", "--no-cache", "--seq-len"]
    questions = [subprocess.Popen([*command, str(length)], **PIPES) for length in lengths]
    cold = {length: fitcheck.estimate(".", seq_len=length).model_dump(mode="json") for length in set(lengths)}
    for length, question in zip(lengths, questions, strict=True):
        out, code = answer(question)
        assert (json.loads(out)["predicted"], code) == (cold[length]["predicted"], 0)


def test_a_full_disk_is_no_answer_rather_than_does_not_fit(start_stub):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    start_stub()
    with Path("/dev/full").open("w") as full:
        assert answer(by_formula(stdout=full))[1] == 2


def test_a_broken_installation_is_no_answer_rather_than_does_not_fit(socket, tmp_path):
    (tmp_path / "site" / "typer.py").write_text("raise ImportError('half uninstalled')")
    assert answer(by_formula(env=os.environ | {"FITCHECK_WARM": "0"}))[1] == 2
