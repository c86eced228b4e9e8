"""Shortens transformers' sampling loop. Most tokens skip the model, and the cache catches up before the others."""

from functools import wraps
from typing import Any

import torch

from ...nullgpu import library
from . import channel, history
from .patches import around

_AT_EACH_END, _STRIDE = 3, 128
"""The model runs for this many tokens at the start and at the end, and once in each stride between."""
_SHORTEST = 32
"""A shorter generation runs whole in no time."""


def adapt(module: Any) -> None:
    @around(module.GenerationMixin, "_sample")
    def sample(run: Any, model: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        tokens = (getattr(kwargs.get("stopping_criteria"), "max_length", None) or 0) - input_ids.shape[-1]
        cache = next((value for value in kwargs.values() if type(value).__name__ == "DynamicCache"), None)
        if tokens < _SHORTEST or cache is None:
            return run(model, input_ids, *args, **kwargs)
        channel.tell("progress", f"generating {tokens:,} tokens")
        channel.assume(f"Of {tokens:,} generated tokens, the model ran for the first, the last and every {_STRIDE}th.")
        library.add_doubt("how a growing cache fragments memory")
        own_forward = vars(model).get("forward")
        decoder = _Decoder(model.forward, cache, tokens)
        # Its signature is read. The decoder must not hold this wrapper, or the cycle would keep the cache alive.
        model.forward = wraps(model.forward)(lambda *args, **kwargs: decoder.forward(args, kwargs))
        try:
            return run(model, input_ids, *args, **kwargs)
        finally:
            del model.forward
            if own_forward is not None:
                model.forward = own_forward


class _Decoder:
    def __init__(self, forward: Any, cache: Any, tokens: int) -> None:
        self._run, self._cache, self._tokens = forward, cache, tokens
        self._calls = self._skipped = 0
        self._updates: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        """What one token adds to each layer of the cache, on the meta device."""
        self._outputs: Any = None

    def forward(self, args: Any, kwargs: Any) -> Any:
        self._calls += 1
        history.drain_if_long()
        is_in_middle = _AT_EACH_END < self._calls <= self._tokens - _AT_EACH_END and self._calls % _STRIDE
        if is_in_middle and self._updates:
            self._skipped += 1
            return self._outputs
        self._outputs = None
        self._catch_up()
        self._updates = []
        around(self._cache, "update")(self._note_update)
        try:
            self._outputs = self._run(*args, **kwargs)
        finally:
            del self._cache.update
        return self._outputs

    def _note_update(
        self, update: Any, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._updates.append((keys.to("meta"), values.to("meta"), layer))
        self._device = keys.device
        return update(keys, values, layer, *args, **kwargs)

    def _catch_up(self) -> None:
        for keys, values, layer in self._updates if self._skipped else ():
            self._cache.update(self._for_skipped(keys), self._for_skipped(values), layer)
        self._skipped = 0

    def _for_skipped(self, one_token: torch.Tensor) -> torch.Tensor:
        *before, _, width = one_token.shape
        return torch.empty((*before, self._skipped, width), dtype=one_token.dtype, device=self._device)
