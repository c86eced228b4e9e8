"""An out-of-memory report, and what it means."""

from typing import Literal

from fitcheck.spec.base import Spec
from fitcheck.spec.estimate import Result, Share


class MemoryReport(Spec):
    """The figures of torch's message. What its wording does not give is absent."""

    requested_mib: float | None = None
    capacity_mib: float | None = None
    allocated_mib: float | None = None
    reserved_mib: float | None = None
    free_mib: float | None = None
    process_mib: float | None = None
    allowed_mib: float | None = None
    private_pools_mib: float | None = None
    processes_mib: dict[str, float] = {}
    device: int | None = None


class Diagnosis(Result, MemoryReport):
    cause: Literal["too_big", "fragmentation", "other_process", "huge_tensor"] | None
    """Absent only for a snapshot in which nothing ran out."""
    explanation: str
    remedies: list[str] = []
    expandable_segments_helps: bool = False
    notes: list[str] = []
    messages: int = 0
    """How many the log holds. The first is diagnosed, as the others usually follow from it."""
    tensors: list[Share] = []
    """The job's tensors that match the failed request, or a snapshot's largest holders."""
