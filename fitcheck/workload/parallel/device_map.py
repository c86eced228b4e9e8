"""device_map="auto": one process, whose layers are spread over the cards as they load. Nothing is wrapped."""

from torch import nn

from fitcheck.workload.parallel.mode import ParallelMode


class Mode(ParallelMode):
    def distribute(self, model: nn.Module) -> nn.Module:
        self.machine.adopt(model)
        return model
