"""What else fits, or what to change."""

from rich.console import Group, RenderableType

from fitcheck.report.text import VERDICT_STYLES, flags, mib, notes, text
from fitcheck.spec.estimate import Advice, Change, Estimate, Verdict


def room(answer: Estimate, advice: Advice) -> str:
    batch = f"batch {advice.max_batch_size:,} at {answer.job.seq_len:,} tokens"
    return f"up to {batch}, or {advice.max_seq_len:,} tokens at batch {answer.job.batch_size:,}"


def show_advice(answer: Estimate, advice: Advice) -> RenderableType:
    if answer.verdict is Verdict.FITS:
        return notes("room   ", [room(answer, advice)])
    changes = sorted([*advice.changes, *filter(None, [advice.combined])], key=lambda it: it.verdict is not Verdict.FITS)
    parts: list[RenderableType] = []
    for keeps, heading in ((True, "Changes that leave the training result the same"), (False, "Changes that alter it")):
        if listed := [_change(change) for change in changes if change.keeps_result is keeps]:
            parts += ["", text(heading, "bold"), *listed]
    if not any(change.verdict is Verdict.FITS for change in changes):
        parts += ["", text("Nothing that was tried fits this card. `fitcheck plan --search gpu` finds one that does.")]
    return Group(*parts)


def _change(change: Change) -> RenderableType:
    what = f"{change.title}: saves {mib(change.saving_mib)} MiB, needs {mib(change.process_mib)}; cost: {change.cost}"
    label = {"fits": "fits ", "tight": "tight", "oom": "short"}[change.verdict]
    return notes(label, [what, text(flags(change.options), "cyan")], VERDICT_STYLES[change.verdict])
