"""`measure --device null`: the CUDA probe on the null GPU, with a hollow checkpoint."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import initialization
from transformers.dynamic_module_utils import custom_object_save

from fitcheck.measure.probes import CudaProbe
from fitcheck.nullgpu import hollow, library, reads
from fitcheck.nullgpu.attach import attach
from fitcheck.nullgpu.stated_reads import sentences
from fitcheck.spec.errors import Unsupported
from fitcheck.spec.gpu import Gpu
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model
from fitcheck.workload.blueprint import Blueprint
from fitcheck.workload.libraries import quiet


class NullProbe(CudaProbe):
    """The allocator's counters are torch's own. There is no context to read, and no clock."""

    def __init__(self, gpu: Gpu) -> None:
        attach()
        super().__init__(0)
        self._gpu = gpu

    def context_bytes(self) -> None:
        return None

    def gpu(self) -> Gpu:
        return self._gpu


@contextmanager
def hollow_model(model: Model, job: Job) -> Iterator[Model]:
    """The same model, at a location that holds its hollow checkpoint."""
    blueprint = Blueprint(model, job)
    with tempfile.TemporaryDirectory(prefix="fitcheck-hollow-") as folder:
        with quiet(), torch.device("meta"), initialization.no_init_weights():
            skeleton = blueprint.build()
            blueprint.finish(skeleton)
        hollow.write_checkpoint(Path(folder), hollow.entries_of(skeleton, model.quantization))
        if blueprint.needs_own_code:
            custom_object_save(skeleton, folder)
            custom_object_save(skeleton.config, folder)
        skeleton.config.save_pretrained(folder)
        yield model.model_copy(update={"location": folder})


@contextmanager
def naming_what_is_missing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not library.missing():
            raise
        raise Unsupported(
            f"this job calls {', '.join(library.missing())}, which the null GPU lacks. Measure it on a real card."
        ) from error


def assumptions() -> list[str]:
    doubts = [f"Left out, as only a card can tell: {doubt}." for doubt in library.doubts()]
    return sentences(reads.noted()) + doubts
