"""Where fitcheck keeps things."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_config_path


def config_folder() -> Path:
    return Path(os.environ.get("FITCHECK_CONFIG_DIR") or user_config_path("fitcheck", appauthor=False))


def cache_folder() -> Path:
    return Path(os.environ.get("FITCHECK_CACHE_DIR") or user_cache_path("fitcheck", appauthor=False))


def null_gpu_folder() -> Path:
    """What is compiled for the null GPU. It is the one place where a command under `run` can really write."""
    return cache_folder() / "null-gpu"
