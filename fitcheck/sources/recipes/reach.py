"""How far a key that is not modelled could move the memory.

These set the band's width and never move a prediction. One that removes all of a part is a bound. The other shares,
and those that raise a part, are judgement.
"""

from fitcheck.spec.recipe import Reach

LESS_IN_LAYERS = Reach(less={"layers": 1})
FUSED_LAYERS = Reach(less={"layers": 0.5})
"""Fused projections, norms and activations. Axolotl's LoRA kernels save a third in benchmarks/recipe_runs.json."""
LESS_ACTIVATION = Reach(less={"activations": 1})
LESS_GRADIENT = Reach(less={"gradients": 1})
LESS_OPTIMIZER = Reach(less={"optimizer": 1})
LESS_TRAINED = Reach(less={"adapters": 1, "optimizer": 1, "gradients": 1, "layers": 1})
LESS_WEIGHT = Reach(less={"weights": 1})
HALF_THE_WEIGHTS = Reach(less={"weights": 0.5})
LESS_REFERENCE = Reach(less={"weights": 0.5, "activations": 0.5})
LESS_STATE = Reach(less={"weights": 1, "adapters": 1, "optimizer": 1, "gradients": 1})
LESS_OF_ALL = Reach(less=LESS_STATE.less | LESS_ACTIVATION.less)

MORE_ACTIVATION = Reach(more={"activations": 1})
MORE_IN_LAYERS = Reach(more={"layers": 1})
MORE_SHARDED = Reach(more={"unsharded": 1})
MORE_OFFLOADED = Reach(more={"offloaded": 1})
MORE_WEIGHT = Reach(more={"weights": 1})
MORE_GRADIENT = Reach(more={"gradients": 1})
MORE_TRAINED = Reach(more={"weights": 1, "adapters": 1, "optimizer": 1, "gradients": 1})
ADAPTED_HEAD = Reach(more={"adapters": 1, "optimizer": 1, "gradients": 1, "activations": 1})
"""An adapter on the head makes fp32 tensors of the logits' size."""

OTHER_ACTIVATION = Reach(less={"activations": 1}, more={"activations": 1})
OTHER_LAYERS = Reach(less={"layers": 1}, more={"layers": 1})
OTHER_OPTIMIZER = Reach(less={"optimizer": 1, "gradients": 1}, more={"optimizer": 1})
OTHER_ADAPTERS = Reach(less=LESS_TRAINED.less, more={"adapters": 3, "optimizer": 3, "gradients": 3})
OTHER_WEIGHT = Reach(less={"weights": 1}, more={"weights": 1})

OTHER_MODEL_CODE = Reach(less={"layers": 0.25}, more={"layers": 0.25})
UNKNOWN = Reach(
    less={"adapters": 0.5, "optimizer": 0.5, "gradients": 0.5, "activations": 0.5},
    more=MORE_TRAINED.more | MORE_ACTIVATION.more,
)
"""A key that none of the tools has. It may double the job, or halve all that is not the weights."""
