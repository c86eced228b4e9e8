"""One small file from the Hugging Face cache or the Hub."""

import os
import threading
from pathlib import Path

from fitcheck.sources import catalogue
from fitcheck.spec.errors import FitcheckError, did_you_mean, first_line

CONFIG_NAMES = ("config.json", "adapter_config.json")
_PATIENCE_SECONDS = 8


def home_path() -> Path:
    environ = os.environ
    return Path(environ.get("HF_HOME") or Path(environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")).expanduser()


def cache_path() -> Path:
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(named).expanduser() if named else home_path() / "hub"


def cached_folder(model_id: str) -> Path | None:
    """The cached snapshot of the main branch. Read directly, as importing huggingface_hub is slow."""
    try:
        repo = cache_path() / f"models--{model_id.replace('/', '--')}"
        folder = repo / "snapshots" / (repo / "refs" / "main").read_text().strip()
        return folder if any((folder / name).is_file() for name in CONFIG_NAMES) else None
    except (OSError, RuntimeError):
        return None


def download_config(model_id: str) -> Path:
    """The folder that now holds the model's config, or its adapter config. The client alone retries for minutes."""
    outcome: list[Path | Exception] = []

    def attempt() -> None:
        try:
            outcome.append(_download(model_id))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    result = outcome[0] if outcome else TimeoutError(f"no reply in {_PATIENCE_SECONDS} s")
    if isinstance(result, Exception):
        raise _explain(model_id, result) from None
    return result


def _download(model_id: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    for name in CONFIG_NAMES:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(model_id, name), timeout=_PATIENCE_SECONDS)
        except EntryNotFoundError:
            continue
        return Path(hub.hf_hub_download(model_id, name)).parent
    if any(name.lower().endswith(".gguf") for name in hub.list_repo_files(model_id)):
        raise FitcheckError(
            f"{model_id} holds only GGUF files, which cannot be trained. Name the model it was made from."
        )
    raise FitcheckError(f"{model_id} has no config.json, so it is not a transformers model. Name one that is.")


def _explain(model_id: str, error: Exception) -> FitcheckError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, FitcheckError):
        return error
    near = did_you_mean(model_id, catalogue.entries())
    if isinstance(error, GatedRepoError):
        return FitcheckError(
            f"{model_id} is gated. Accept its terms on huggingface.co and run `hf auth login`, or give its config.json."
        )
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return FitcheckError(f'no model "{model_id}" on the Hub, or it is private.{near} `fitcheck models` lists more.')
    return FitcheckError(
        f'cannot reach the Hub for "{model_id}" ({first_line(error)[:80]}).{near} '
        "Offline, give a config.json or a name from `fitcheck models`."
    )
