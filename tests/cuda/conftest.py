"""These tests run on the null GPU, in an environment with torch's CUDA build: `make test-cuda`.

This process imports the libraries and never starts CUDA. Each job is forked from it, and so has a fresh allocator.
"""

import os
from unittest import mock

import pytest

from fitcheck.analysis.null_card import null_card
from fitcheck.nullgpu import library
from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.places import cache_folder, null_gpu_folder

os.environ.update(
    PYTORCH_NVML_BASED_CUDA_CHECK="1",  # Or asking whether there is a GPU would forbid the forks.
    TOKENIZERS_PARALLELISM="false",
    USE_HUB_KERNELS="0",
    TRITON_CACHE_DIR=str(cache_folder() / "triton"),
    TORCHINDUCTOR_CACHE_DIR=str(cache_folder() / "inductor"),
)
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
pytest.register_assert_rewrite("twin")
library.load(null_gpu_folder())
library.pose(null_card(find_gpu("a100-80")))
with mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):  # Asking would start CUDA.
    import bitsandbytes  # noqa: F401


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
