import json
import re
import subprocess

import browser
import pytest
import tiny
from runs import older_run
from support import ROOT

import fitcheck

in_a_browser = pytest.mark.usefixtures("working_browser")
TRAP = "<img src=x onerror=\"document.body.dataset.owned='yes'\"></script><a href='x'>"


@pytest.fixture(scope="module")
def working_browser():
    if browser.PROGRAM is None:
        pytest.skip("needs Chromium or Chrome")
    try:
        browser.visit(ROOT / "LICENSE")
    except subprocess.SubprocessError:
        pytest.skip("the browser does not start here, as under a limit on address space")


def rendered(page):
    """The body as the browser built it, without the scripts."""
    done = browser.visit(page)
    assert not re.findall(r"CONSOLE.*(?:Uncaught|Refused|violates).*", done.stderr)
    return re.sub(r"<script>.*?</script>", "", done.stdout.partition("<body")[2], flags=re.S)


def charts_in(body):
    return body.count('class="plot-container plotly"')


@in_a_browser
@pytest.mark.parametrize(
    ("command", "charts", "words"),
    [
        ("estimate {model} --seq-len 256", 2, ["FITS", ">activations<", ">backward<", ">reserved<"]),
        ("plan {model} --seq-len 256 --vram-mib 1500 --search batch", 1, ["fitcheck estimate", ">fits<"]),
        ("measure {model} --seq-len 64 --precision fp32 --device cpu --random-weights", 1, ["forward peak"]),
        (
            f"profile {ROOT}/examples/gpt.py --no-largest-batch --stages 2 --checkpoint-budget 400",
            2,
            ["gpt.py:", "1F1B"],
        ),
    ],
    ids=["estimate", "plan", "measure", "profile"],
)
def test_each_page_draws_offline(command, charts, words, cli, tmp_path):
    assert cli(command.format(model=tiny.saved(tmp_path)), "--html", tmp_path / "page.html").code == 0
    body = rendered(tmp_path / "page.html")
    assert (charts_in(body), [word for word in words if word not in body]) == (charts, [])


@in_a_browser
def test_a_label_stays_text(cli, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(older_run() | {"config": TRAP}))
    assert cli("compare", tmp_path / "run.json", "--html", tmp_path / "page.html").code == 0
    body = rendered(tmp_path / "page.html")
    assert (charts_in(body), "data-owned" in body, "<img" in body, "&lt;img src=x" in body) == (1, False, False, True)


def test_results_show_themselves_in_a_notebook(tmp_path):
    model = tiny.saved(tmp_path / "<b>")
    results = [fitcheck.estimate(model, seq_len=256), fitcheck.infer(model, runtime="vllm")]
    for html in (result._repr_html_() for result in results):
        assert html.startswith("<pre")
        assert ("FITS" in html, "<b>" in html) == (True, False)
