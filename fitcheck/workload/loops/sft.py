"""TRL's SFTTrainer: Trainer's loop, with the chunked loss that its entry names."""

from typing import Any

import torch

from fitcheck.workload.loops import trainer


class Loop(trainer.Loop):
    def prepare_adapters(self, model: Any) -> None:
        """TRL keeps QLoRA's adapters in bf16."""
        if self.workload.blueprint.bnb_config is None or self.job.autocast != "bf16":
            return
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_magnitude_vector" not in name:
                parameter.data = parameter.data.to(torch.bfloat16)
