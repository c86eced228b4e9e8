"""What the agents write, as fitcheck reads it."""

from typing import Literal, NamedTuple

from fitcheck.nullgpu.stated_reads import Read
from fitcheck.spec.base import Spec


class Event(Spec):
    kind: Literal[
        "started",
        "progress",
        "model",
        "hollow",
        "assumption",
        "warning",
        "refusal",
        "crash",
        "cut",
        "stages",
        "planned steps",
        "one process",
        "ready",
        "report",
    ]
    pid: int
    text: str = ""
    path: str = ""
    """Of a report."""
    count: int = 1
    """Of a pipeline's stages, or of the steps that are planned."""
    frames: list[tuple[str, int | None, str | None]] = []
    """Of a crash: each file, line number and line."""


class Site(NamedTuple):
    line: str
    place: str
    op: str
    in_model: bool
    kind: str


class CardHistory(Spec):
    events: list[tuple[str, int, int, int, int]]
    """alloc, free, reserve or release; the address, size and stream; the index of the site."""
    private_segments: list[tuple[int, int]]
    """The address and size of each segment in a pool of its own, as CUDA graphs have."""
    foreign_bytes: int
    """Taken past torch's allocator, and still held at the end."""
    peak_allocated_bytes: int
    peak_reserved_bytes: int


class Failure(Spec):
    """A request that the card refused."""

    line: str
    place: str
    nbytes: int
    step: int
    card: int
    position: int
    """How many allocations and frees came before it on that card."""


class DataSeen(NamedTuple):
    batches: int
    total: int | None
    complete: bool
    sizes_vary: bool
    failure: str


class Report(Spec):
    """One process's use of its cards."""

    pid: int
    ended: str
    steps: int
    backward_passes: int
    optimizers: list[int]
    """The steps that each has taken."""
    idle_parameters: int
    step_seconds: float | None
    cards: list[CardHistory]
    sites: list[Site]
    shapes: list[tuple[str, int, tuple[int, ...], str]]
    marks: list[tuple[list[int], str, str]]
    kinds: list[tuple[int, str]]
    total_params: int
    trainable_params: int
    failures: list[Failure]
    largest_batch: dict[str, list[int]]
    data: list[DataSeen]
    unread: float | None
    """If a data loader was never read: how many times the largest batch of training its largest is."""
    versions: dict[str, str]
    alloc_conf: str
    rank: int
    world_size: int
    card_name: str
    capacity_bytes: int
    capability: str
    context_bytes: int | None = None
    reads: list[Read] = []
    doubts: list[str] = []
    missing: list[str] = []
    paged_bytes: int = 0
