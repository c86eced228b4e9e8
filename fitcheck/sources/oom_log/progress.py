"""The lines of a log that show a run going on."""

import re
from bisect import bisect_left, bisect_right
from operator import attrgetter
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
_LINE = attrgetter("line")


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
    for index in reversed(range(bisect_right(progress, line, key=_LINE))):
        mark = progress[index]
        if mark.step is not None or mark.kind == "bar" or (mark.kind == "retry" and mark.line < line):
            return mark.step
    return None


def advances(progress: list[Progress], start: int, end: int) -> list[Progress]:
    """Progress after the message on line `start`, up to line `end`."""
    between = progress[bisect_left(progress, start, key=_LINE) : bisect_right(progress, end, key=_LINE)]
    # A step on a message's own line is the one that failed, and a bar that closes prints its last step again.
    later = [mark for mark in between if mark.kind == "retry" or mark.line > start]
    if not later:
        return []
    reached = last_step(progress, start) or 0
    return [mark for mark in later if mark.step not in (0, reached) and (mark.kind != "retry" or mark.line < end)]
