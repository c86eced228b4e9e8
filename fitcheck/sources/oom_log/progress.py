"""The lines of a log that show a run going on."""

import re
from typing import Literal, NamedTuple

from fitcheck.sources.oom_log.lines import Line

_BAR = re.compile(r"(?P<title>.{0,80}?)\s*\d{1,3}%\s*\|[^|]{0,400}\|\s*(?P<step>\d{1,9})/(?P<total>\d{1,9})\b")
_TRAINING_TITLE = re.compile(r"^\W*$|train|epoch|step|loss", re.I)
_OTHER_TITLE = re.compile(r"load|map|token|generat|eval|valid|filter|fetch|pack|split|dataset|captur", re.I)
_STEP = re.compile(r"\b(?:global[_ ])?(?:step|iter|iteration)\b['\"]?[ :=#\[]{1,12}(\d{1,9})(?![\d.]\d)", re.I)
_TRAINER_LOG = re.compile(r"\{['\"]loss['\"]: ")
_RETRY = re.compile(
    r"\bretrying with|\bskipping (?:this |the )?(?:batch|step|sample)|\b(?:reducing|decreasing|halving) (?:the )?batch"
    r"|\btrying (?:again|batch|with)|\bfalling back to|\brestarting\b|\bresuming from|\*{5} Running training",
    re.I,
)
_FINISH = re.compile(
    r"train_runtime|training (?:is )?(?:completed?|finished)|application startup complete|\.fit. stopped", re.I
)


class Progress(NamedTuple):
    line: int
    kind: Literal["bar", "step", "retry", "finish"]
    step: int | None = None


def find_progress(lines: list[Line]) -> list[Progress]:
    found = []
    total = None
    for at, line in enumerate(lines):
        text = line.whole[:1000]
        bar = _BAR.match(line.text) if "%" in text else None
        if _FINISH.search(text):
            found.append(Progress(at, "finish"))
        elif _RETRY.search(text):
            found.append(Progress(at, "retry"))
            total = None
        elif bar:
            if not _TRAINING_TITLE.search(bar["title"]) or _OTHER_TITLE.search(bar["title"]):
                continue
            # Trainer's bar for evaluation has no title either. It starts while that for training is unfinished.
            if total not in (None, bar["total"]):
                continue
            if bar["step"] == bar["total"]:  # It may have counted anything, and what fails later is not its work.
                found.append(Progress(at, "bar"))
                total = None
            else:
                found.append(Progress(at, "bar", int(bar["step"])))
                total = bar["total"]
        elif "slurm" not in text and "srun" not in text and (named := _STEP.search(text)):
            found.append(Progress(at, "step", int(named[1])))
        elif _TRAINER_LOG.search(text):
            found.append(Progress(at, "step"))
    return found


def last_step(progress: list[Progress], line: int) -> int | None:
    """The last step up to this line, unless a bar has finished or a retry has begun since."""
    for mark in reversed(progress):
        if mark.line > line:
            continue
        if mark.step is not None or mark.kind == "bar" or (mark.kind == "retry" and mark.line < line):
            return mark.step
    return None
