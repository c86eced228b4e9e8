"""Imported by a sitecustomize, it makes the null GPU pass for a real T4 in that process."""

from fitcheck.analysis.null_card import null_card
from fitcheck.nullgpu import library
from fitcheck.nullgpu.imports import after_import
from fitcheck.sources.gpus import find_gpu
from fitcheck.sources.places import null_gpu_folder


def _attach(_):
    from fitcheck.nullgpu.attach import attach

    attach()


library.load(null_gpu_folder())
library.pose(null_card(find_gpu("t4")))
after_import("torch", _attach)
