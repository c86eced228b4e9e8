"""A model, known by its config."""

from typing import Any

from fitcheck.spec.base import Spec


class Model(Spec):
    id: str
    origin: str
    """Where the config came from, in words."""
    config: dict[str, Any]
    location: str | None = None
    """The folder or Hub id that holds its weights and any code of its own."""
    revision: str | None = None
    subfolder: str | None = None

    @property
    def hub_options(self) -> dict[str, str]:
        """What from_pretrained needs beside `location`."""
        options = {"revision": self.revision, "subfolder": self.subfolder}
        return {name: value for name, value in options.items() if value}

    @property
    def text_config(self) -> dict[str, Any]:
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) else self.config

    @property
    def quantization(self) -> dict[str, Any]:
        found = self.config.get("quantization_config") or self.text_config.get("quantization_config")
        return found if isinstance(found, dict) else {}

    @property
    def context_length(self) -> int | None:
        keys = ("max_position_embeddings", "n_positions", "max_target_positions", "seq_length", "max_seq_len")
        return next((self.text_config[key] for key in keys if isinstance(self.text_config.get(key), int)), None)
