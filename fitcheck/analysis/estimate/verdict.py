"""The verdict and the band, from replays under the card's real capacity."""

import math
from typing import NamedTuple

from fitcheck.replay.player import Replay, replay
from fitcheck.replay.tape import Tape
from fitcheck.spec.alloc_conf import AllocConf, Ties
from fitcheck.spec.estimate import Verdict


class Margins(NamedTuple):
    """What the process takes beside the replay, and how well that is known."""

    outside_bytes: float
    outside_doubt_bytes: float
    doubt_against: float
    doubt_in_favour: float
    residual: float = 0
    """A calibration's correction, as a share of the reserved bytes."""


class Judgement(NamedTuple):
    verdict: Verdict
    replay: Replay
    """Under the card's capacity if that completes, else on a card large enough."""
    reserved_bytes: float
    low_bytes: float
    high_bytes: float


def judge(tape: Tape, conf: AllocConf, capacity_bytes: float, margins: Margins, worse: Tape | None = None) -> Judgement:
    """It fits if it completes with the doubt against it, and does not if it fails with the doubt in its favour.

    The figures follow the release that `conf` names. The doubt includes another release's order of breaking ties,
    and `worse`, a tape under a harsher assumption.
    """
    outside, scale = margins.outside_bytes, 1 + margins.residual
    roomy = replay(tape, conf)
    loaded = min(tape.positions("loaded"), default=0)
    weights = sum(it.nbytes for it in tape.live_at(loaded) if it.stream >= 0)
    slack, grace = (
        margins.outside_doubt_bytes + share * max(0, roomy.peak_reserved - weights)
        for share in (margins.doubt_against, margins.doubt_in_favour)
    )
    free, allowed = capacity_bytes - outside, conf.allowed_bytes(capacity_bytes)
    room = min(free, allowed)
    other_order = Ties.OLDEST_SEGMENT if conf.ties is Ties.LOWEST_ADDRESS else Ties.LOWEST_ADDRESS
    variants = [(tape, other_order), *([(worse, conf.ties)] if worse else [])]
    floor = roomy.peak.peak_allocated + outside - margins.outside_doubt_bytes

    def outcome(verdict: Verdict, shown: Replay, replays: list[Replay]) -> Judgement:
        reserved = max(shown.peak.peak_allocated, shown.peak_reserved * scale)
        low = min(it.peak_reserved for it in replays) * scale + outside - grace
        high = max(it.highest_reserved for it in replays) * scale + outside + slack
        return Judgement(
            verdict, shown, reserved, min(max(low, floor), reserved + outside), max(high, reserved + outside)
        )

    def under(extra_bytes: float, of: Tape = tape, ties: Ties = conf.ties) -> Replay:
        return replay(of, conf, (free + extra_bytes) / scale, ties, (allowed + extra_bytes) / scale)

    def untouched(unlimited: Replay, doubt_bytes: float) -> bool:
        """Whether the limits would change nothing. A memory fraction can act before it is reached."""
        return allowed == math.inf and unlimited.highest_reserved * scale + doubt_bytes <= room

    if roomy.peak.peak_allocated > room + grace:
        return outcome(Verdict.OOM, roomy, [roomy])
    replays = [roomy, *(replay(of, conf, ties=order) for of, order in variants)]
    if all(untouched(it, slack) for it in replays):
        return outcome(Verdict.FITS, roomy, replays)
    actual = roomy if untouched(roomy, 0) else under(0)
    if actual.failure:
        generous = under(grace)
        if generous.failure:
            return outcome(Verdict.OOM, roomy, [roomy])
        return outcome(Verdict.TIGHT, roomy, [*replays, generous])
    if floor + slack + margins.outside_doubt_bytes > capacity_bytes:  # The tensors alone leave less than the doubt.
        return outcome(Verdict.TIGHT, actual, [*replays, actual])
    cautious = []
    for (of, order), unlimited in zip([(tape, conf.ties), *variants], replays, strict=True):
        cautious.append(unlimited if untouched(unlimited, slack) else under(-slack, of, order))
        if cautious[-1].failure:
            return outcome(Verdict.TIGHT, actual, [*replays, actual])
    return outcome(Verdict.FITS, actual, cautious)
