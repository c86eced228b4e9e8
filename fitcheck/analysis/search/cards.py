"""The smallest card that holds a job, or else the fewest cards."""

from fitcheck.analysis.search.trials import Changes, Found, Trials
from fitcheck.sources.gpus import all_gpus
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.job import MAX_GPUS, Job

_CARDS_LISTED = 3
_NEXT_SIZE = 1.08
"""Cards that are sold as one size differ by up to this, mostly through ECC. One of each size is listed."""
_LARGE_CARD = "h100-sxm"
"""What clusters are usually made of."""
_MOST_MACHINES = 512
_SMALL_CLUSTER_MACHINES = 4
"""Up to this many machines the count is doubled. Beyond them the search first asks whether any count is enough."""


def smallest_first(trials: Trials) -> list[Found]:
    """The smallest single cards. With --gpu, or when no card is enough, the fewest cards that share the job."""
    named = trials.request.job.gpu
    on_one_card = trials.ask({"gpu": named or _LARGE_CARD}, "one card")
    found = [] if named else _single_cards(trials, on_one_card.predicted.peak_allocated_mib)
    return found or _fewest_cards(trials, named or _LARGE_CARD)


def _single_cards(trials: Trials, tensors_mib: float) -> list[Found]:
    found: list[Found] = []
    for gpu in sorted(all_gpus().values(), key=lambda gpu: gpu.capacity_mib):
        listed_mib = found[-1].answer.gpu.capacity_mib if found else 0
        if gpu.capacity_mib <= max(tensors_mib, listed_mib * _NEXT_SIZE) or not _suits(gpu, trials.request.job):
            continue
        if answer := trials.fitting({"gpu": gpu.key}, gpu.name):
            found.append(Found(gpu.name, {"gpu": gpu.key}, answer))
            trials.best_so_far = found[0].title
        if len(found) == _CARDS_LISTED:
            break
    return found


def _suits(gpu: Gpu, job: Job) -> bool:
    """Leaves out laptops, cards that only emulate the job's bf16, and AMD's, whose predictions are less certain."""
    emulates = gpu.half != "bf16" and "bf16" in (job.precision, job.autocast)
    return not (emulates or gpu.rocm or gpu.key.endswith("-laptop"))


def _counts(trials: Trials) -> list[int]:
    """Any number within one machine, and whole machines beyond."""
    job = trials.request.job
    if "num_gpus" in trials.request.fixed:
        return [job.num_gpus]
    machine = job.gpus_per_node
    return [*range(1, machine), *range(machine, min(_MOST_MACHINES * machine, MAX_GPUS) + 1, machine)]


def _fewest_cards(trials: Trials, gpu: str) -> list[Found]:
    counts, job = _counts(trials), trials.request.job

    def try_count(index: int) -> Found | None:
        count = counts[index]
        sharing: Changes = {"num_gpus": count}
        if count > 1 and not job.sharded:
            sharing["parallel"] = "fsdp2"
        changes = {"gpu": gpu} | trials.unfixed(sharing)
        answer = trials.fitting(changes, f"{count} × {gpu}")
        if answer is None:
            return None
        trials.best_so_far = f"{count} × {answer.gpu.name}"
        return Found(trials.best_so_far, changes, answer)

    too_few, enough, last = -1, 0, len(counts) - 1
    while (best := try_count(enough)) is None:
        if enough == last:
            return []
        too_few = enough
        enough = min(2 * enough + 1, last) if enough < _SMALL_CLUSTER_MACHINES * job.gpus_per_node else last
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if found := try_count(middle):
            enough, best = middle, found
        else:
            too_few = middle
    return [best]
