"""transformers' Trainer, and all that are built on it: evaluates once, and skips the work that only repeats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import channel, loaders, steps
from .patches import around, replace

_MOST_BATCHES_RUN = 3
"""When accumulating, every batch between the first and the last allocates alike, so one stands for all."""


class _EnoughEvaluated(BaseException):
    """Not an Exception, so that no handler on the way takes it for a failure."""


class _AnyMetrics(dict[str, float]):
    def __missing__(self, name: str) -> float:
        return 1.0


def adapt(module: Any) -> None:
    replace(module, "get_reporting_integration_callbacks", lambda *_, **__: [])  # No tracker hears of this run.

    @around(module.Trainer, "__init__")
    def create(initialize: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(trainer, *args, **kwargs)
        loaders.leave_evaluation_to_trainer()
        trainer.add_callback(_callback(module.TrainerCallback, trainer))
        around(trainer, "evaluate")(lambda evaluate, *args, **kwargs: _evaluate(trainer, evaluate, args, kwargs))
        around(trainer, "predict")(lambda predict, *args, **kwargs: _predict(trainer, predict, args, kwargs))
        if channel.settings().on_null_gpu:
            _skip_middle_batches(trainer)


def _callback(base: Any, trainer: Any) -> Any:
    class Fitcheck(base):
        def on_train_begin(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            channel.tell("planned steps", count=int(state.max_steps))

        def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            """Training ends here, after any evaluation that is scheduled, so that what the script does next is seen."""
            is_over = steps.done() >= steps.wanted()
            is_scheduled = getattr(arguments, "eval_strategy", "no") != "no" and trainer.eval_dataset is not None
            control.should_evaluate = is_over and is_scheduled
            if is_over:
                steps.cut_short("training")
                control.should_training_stop, control.should_save = True, False
                arguments.load_best_model_at_end = False

    return Fitcheck()


def _skip_middle_batches(trainer: Any) -> None:
    """GRPO's steps are left whole, since their count decides when it generates."""
    losses: list[torch.Tensor] = []

    @around(trainer, "training_step")
    def training_step(run: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_last = trainer.accelerator.sync_gradients
        if len(losses) >= _MOST_BATCHES_RUN - 1 and not is_last and not hasattr(trainer, "_buffered_inputs"):
            return losses[-1]
        loss = run(*args, **kwargs)
        losses[:] = [] if is_last else [*losses, loss.detach()]
        return loss


def _predict(trainer: Any, predict: Any, args: Any, kwargs: Any) -> Any:
    """After training, the run ends with it. Before, the script may need what it gives, so it runs whole."""
    if steps.done() < steps.wanted():
        return predict(*args, **kwargs)
    _evaluate(trainer, predict, args, kwargs)
    return steps.stop()


def _evaluate(trainer: Any, evaluate: Any, args: Any, kwargs: Any) -> Mapping[str, float]:
    """The largest batch runs. If its predictions pile up on the card, copies of them stand for the other batches."""
    counts = {"wanted": 1, "done": 0}
    first: list[Any] = []

    def evaluation_loop(loop: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        counts["wanted"] = _batches_kept_on_card(trainer, loader, kwargs.get("prediction_loss_only"))
        return loop(loader, *args, **kwargs)

    def prediction_step(predict: Any, *args: Any, **kwargs: Any) -> Any:
        if first and counts["done"] + 1 < counts["wanted"]:
            return tree_map_only(
                torch.Tensor, lambda tensor: torch.zeros_like(tensor, device=trainer.args.device), first[0]
            )
        outputs = predict(*args, **kwargs)
        first.append(tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), outputs))
        return outputs

    def on_prediction_step(notify: Any, *args: Any, **kwargs: Any) -> Any:
        counts["done"] += 1
        if counts["done"] >= counts["wanted"]:
            raise _EnoughEvaluated
        return notify(*args, **kwargs)

    patched: list[tuple[Any, Any]] = [
        (trainer, evaluation_loop),
        (trainer, prediction_step),
        (trainer.callback_handler, on_prediction_step),
    ]
    originals = [getattr(owner, wrapper.__name__) for owner, wrapper in patched]
    for owner, wrapper in patched:
        around(owner, wrapper.__name__)(wrapper)
    try:
        with steps.evaluation(), loaders.repeating_the_largest():
            evaluate(*args, **kwargs)
    except _EnoughEvaluated:
        trainer.control.should_evaluate = False
    finally:
        for (owner, wrapper), original in zip(patched, originals, strict=True):
            setattr(owner, wrapper.__name__, original)
    return _AnyMetrics(eval_loss=1.0)


def _batches_kept_on_card(trainer: Any, loader: Any, loss_only: bool | None) -> int:
    arguments = trainer.args
    if loss_only or arguments.prediction_loss_only or getattr(arguments, "batch_eval_metrics", False):
        return 1
    try:
        count = len(loader)
    except TypeError:
        channel.warn("The evaluation set has no length, so the predictions that pile up on the card are not counted.")
        return 1
    kept = min(count, arguments.eval_accumulation_steps or count)
    channel.assume(f"Evaluation keeps the predictions of {kept:,} batches on the card, each as large as the largest.")
    return int(kept)
