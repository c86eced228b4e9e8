"""Gets a job's tape as cheaply as it can: from the cache, from between two cached tapes, or by tracing."""

from contextlib import suppress

from fitcheck.replay.interpolate import LENGTH_GRID, NotCovered, between
from fitcheck.replay.tape import Tape
from fitcheck.replay.unfold import unfold
from fitcheck.sources import cache
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target

_NOT_IN_THE_TAPE = {"gpu", "vram_mib", "alloc_conf", "batch_size", "seq_len", "qlora", "flash_attn", "torch_version"}
"""The release does shape a tape, but through the target."""
Point = tuple[int, int]


def get_tape(
    model: Model,
    job: Job,
    target: Target,
    *,
    use_cache: bool = True,
    interpolate: bool = True,
    serving: bool = False,
    skewed: bool = False,
) -> Tape:
    """The whole, unfolded tape."""
    use_cache = use_cache and not job.trust_remote_code  # Such code can change while the config stays the same.
    ignored = _NOT_IN_THE_TAPE - ({"vram_mib"} if job.parallel == "device-map" else set())
    family = cache.key_of(model.config, job.model_dump(exclude=ignored), target, serving, skewed)
    point = (job.batch_size, job.seq_len)
    tape = _stored(family, point) if use_cache else None
    if tape is None and use_cache and interpolate:
        points = {tuple(map(int, key.split("-")[1:])) for key in cache.keys_starting(f"{family}-")}
        with suppress(NotCovered):
            tape = _covered(family, points, point, axes=(0, 1))
    if tape is None:
        from fitcheck.trace.tracer import trace

        tape = trace(model, job, target, serving=serving, skewed=skewed)
        if use_cache:
            cache.write(_key(family, point), tape.to_json())
    return unfold(tape)


def _key(family: str, point: Point) -> str:
    return f"{family}-{point[0]}-{point[1]}"


def _stored(family: str, point: Point) -> Tape | None:
    data = cache.read(_key(family, point))
    return None if data is None else Tape.from_json(data)


def _covered(family: str, points: set[tuple[int, ...]], point: Point, axes: tuple[int, ...]) -> Tape:
    """Between the nearest tapes on one axis, each of which may itself lie between two on the other."""
    if point in points and (tape := _stored(family, point)):
        return tape
    for axis in axes:
        wanted, grid = point[axis], LENGTH_GRID if axis else 1
        others = tuple(other for other in axes if other != axis)
        in_line = {it[axis] for it in points if it[1 - axis] == point[1 - axis]}
        for sizes in (in_line, {it[axis] for it in points})[: 1 + len(others)]:
            below = max((size for size in sizes if size < wanted and not size % grid), default=None)
            above = min((size for size in sizes if size > wanted and not size % grid), default=None)
            if below and above and not wanted % grid:
                with suppress(NotCovered):
                    ends = [(point[0], size) if axis else (size, point[1]) for size in (below, above)]
                    low, high = (_covered(family, points, end, others) for end in ends)
                    return between(low, high, (below, wanted, above))
    raise NotCovered
