"""Gets a job's tape as cheaply as it can: from the cache, from between two cached tapes, or by tracing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fitcheck.replay.interpolate import LENGTH_GRID, NotCovered, between
from fitcheck.replay.tape import Tape
from fitcheck.replay.unfold import unfold
from fitcheck.sources import cache
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.spec.target import Target

_NOT_IN_THE_TAPE = {
    "gpu",
    "vram_mib",
    "alloc_conf",
    "batch_size",
    "seq_len",
    "qlora",
    "flash_attn",
    "torch_version",
    "ram_efficient_loading",
}
"""The release does shape a tape, but through the target."""


class Size(NamedTuple):
    batch_size: int
    seq_len: int


@dataclass(frozen=True)
class Family:
    """The tapes of one job at any size. They are stored folded."""

    model: Model
    job: Job
    target: Target
    serving: bool = False
    skewed: bool = False

    @property
    def size(self) -> Size:
        """That of the job itself."""
        return Size(self.job.batch_size, self.job.seq_len)

    @cached_property
    def key(self) -> str:
        ignored = set(_NOT_IN_THE_TAPE)
        if self.job.parallel_entry.follows_capacity:
            ignored.remove("vram_mib")
        options = self.job.model_dump(exclude=ignored)
        return cache.key_of(self.model.config, options, self.target, self.serving, self.skewed)

    def trace(self, size: Size) -> Tape:
        from fitcheck.trace.tracer import trace

        job = self.job.model_copy(update=size._asdict())
        return trace(self.model, job, self.target, serving=self.serving, skewed=self.skewed)

    def store(self, size: Size, tape: Tape) -> None:
        cache.write(self._key_at(size), tape.to_json())

    def stored(self, size: Size) -> Tape | None:
        data = cache.read(self._key_at(size))
        return None if data is None else Tape.from_json(data)

    def covered(self, size: Size) -> Tape | None:
        """Between stored tapes: two of this length, two of this batch, or four around both."""
        known = {Size(*map(int, key.split("-")[1:])) for key in cache.keys_starting(f"{self.key}-")}
        with suppress(NotCovered):
            return self._at_batch(size, known)
        at_this_length = [other.batch_size for other in known if other.seq_len == size.seq_len]
        for batches in (at_this_length, [other.batch_size for other in known]):
            with suppress(NotCovered):
                below, above = _nearest_around(size.batch_size, batches)
                low, high = (self._at_batch(Size(batch, size.seq_len), known) for batch in (below, above))
                return between(low, high, (below, size.batch_size, above))
        return None

    def _at_batch(self, size: Size, known: set[Size]) -> Tape:
        """The stored tape, or the one between two stored tapes of this batch."""
        if size in known and (tape := self.stored(size)):
            return tape
        if size.seq_len % LENGTH_GRID:
            raise NotCovered
        lengths = [length for batch, length in known if batch == size.batch_size and length % LENGTH_GRID == 0]
        below, above = _nearest_around(size.seq_len, lengths)
        low, high = (self.stored(Size(size.batch_size, length)) for length in (below, above))
        if low is None or high is None:
            raise NotCovered
        return between(low, high, (below, size.seq_len, above))

    def _key_at(self, size: Size) -> str:
        return f"{self.key}-{size.batch_size}-{size.seq_len}"


listeners: list[Callable[[Family, Tape], None]] = []
"""Each is told of every tape that had to be traced and was stored."""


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
    family = Family(model, job, target, serving, skewed)
    if not use_cache or job.trust_remote_code:  # Such code can change while the config stays the same.
        return unfold(family.trace(family.size))
    tape = family.covered(family.size) if interpolate else family.stored(family.size)
    if tape is None:
        tape = family.trace(family.size)
        family.store(family.size, tape)
        for listener in listeners:
            listener(family, tape)
    return unfold(tape)


def _nearest_around(wanted: int, values: list[int]) -> tuple[int, int]:
    below = max((value for value in values if value < wanted), default=None)
    above = min((value for value in values if value > wanted), default=None)
    if below is None or above is None:
        raise NotCovered
    return below, above
