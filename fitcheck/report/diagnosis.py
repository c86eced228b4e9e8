"""Why a run ran out of memory."""

from rich.console import Group, RenderableType
from rich.text import Text

from fitcheck.report.text import mib, notes, table
from fitcheck.spec.diagnosis import Diagnosis

_CAUSES = {
    "too_big": "THE JOB IS TOO BIG",
    "fragmentation": "FRAGMENTATION",
    "other_process": "ANOTHER PROCESS",
    "huge_tensor": "ONE HUGE TENSOR",
    None: "SNAPSHOT",
}


def show(result: Diagnosis) -> RenderableType:
    sizes = {
        name: getattr(result, f"{name}_mib") for name in ("requested", "allocated", "reserved", "free", "capacity")
    }
    several = [f"The log has {result.messages:,} such messages; this is the first."] * (result.messages > 1)
    heading = "tensors of the requested size" if result.messages else "held by"
    tensors: list[RenderableType] = ["", table([heading, ">MiB"], [(it.label, mib(it.mib)) for it in result.tensors])]
    return Group(
        Text.assemble((_CAUSES[result.cause], "bold red" if result.cause else "bold"), "  ", result.explanation),
        notes("MiB ", [" · ".join(f"{name} {mib(size)}" for name, size in sizes.items() if size is not None)]),
        notes("do  ", result.remedies),
        notes("note", result.notes + several),
        *(tensors if result.tensors else []),
    )
