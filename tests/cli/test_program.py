"""The real program, in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest
import tiny
from support import program

from fitcheck import __version__

FORMULA = ["estimate", "meta-llama/Llama-3.1-8B", "--engine", "formula", "--no-lora"]


def imports(*words):
    done = program(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode in (0, 1), done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("words", [["--help"], ["gpus"], ["models"], FORMULA])
def test_no_torch_where_none_is_needed(words):
    found = imports(*words)
    assert "typer" in found
    assert not {"torch", "transformers", "numpy"} & found


def test_no_torch_for_a_repeated_question_or_one_between_two_traces(cli, tmp_path):
    model = tiny.saved(tmp_path)
    for size in (2, 8):
        cli("estimate", model, f"--gpu 4090 --seq-len 128 --batch-size {size}")
    for gpu, size in (("4090", 2), ("l4", 5)):
        assert "torch" not in imports("estimate", model, "--gpu", gpu, "--seq-len", 128, "--batch-size", size)


def test_version():
    assert program("--version").stdout == f"fitcheck {__version__}\n"


def test_completion():
    asking = {"_FITCHECK_COMPLETE": "complete_bash", "COMP_WORDS": "fitcheck estimate --quant n", "COMP_CWORD": "3"}
    assert program(env=os.environ | asking).stdout.split() == ["none", "nf4"]


def test_a_closed_pipe_keeps_the_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    done = program(*FORMULA, capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
def test_a_full_disk_is_no_answer():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = program(*FORMULA, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count("\n"), "cannot write the answer: No space" in done.stderr) == (
        2,
        1,
        True,
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize(
    ("streams", "code"), [(">/dev/full 2>&1", 2), ("2>&-", 0), (">&-", 0), ("--json 2>/dev/full", 0)]
)
def test_exit_1_never_means_a_broken_stream(streams, code):
    line = f"{sys.executable} -m fitcheck estimate Qwen/Qwen3-0.6B --engine formula --gpu t4 --seq-len 64 {streams}"
    assert subprocess.run(["sh", "-c", line], capture_output=True, timeout=120).returncode == code


def test_an_ascii_terminal():
    done = program(*FORMULA, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "batch 1 x 2048" in done.stdout, "?" in done.stdout) == (1, True, False)


@pytest.mark.skipif(os.name != "posix", reason="needs signals and named pipes")
def test_ctrl_c(tmp_path):
    os.mkfifo(tmp_path / "log")
    command = [sys.executable, "-m", "fitcheck", "diagnose", tmp_path / "log"]
    listen = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **listen) as child, (tmp_path / "log").open("w"):
        child.send_signal(signal.SIGINT)  # It has opened the pipe, so it is at work.
        assert (child.wait(60), child.stderr.read().strip()) == (130, b"")


@pytest.mark.parametrize("command", ["", "estimate", "run"])
def test_help_gives_no_type_for_a_switch(command, cli):
    shown = cli(command, "--help").out
    assert ("--help" in shown, "bool" in shown) == (True, False)
