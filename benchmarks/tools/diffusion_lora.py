"""A LoRA on a UNet of Stable Diffusion 1's size, loaded from a folder that holds only its config."""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig

with torch.device("meta"):
    UNet2DConditionModel(sample_size=64, cross_attention_dim=768).save_config("pipeline/unet")
accelerator, scheduler = Accelerator(mixed_precision="bf16"), DDPMScheduler()
unet = UNet2DConditionModel.from_pretrained("pipeline", subfolder="unet", torch_dtype=torch.bfloat16)
unet.requires_grad_(False).add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
optimizer = torch.optim.AdamW([parameter for parameter in unet.parameters() if parameter.requires_grad])
loader = torch.utils.data.DataLoader([(torch.ones(4, 64, 64), torch.ones(77, 768))] * 100, batch_size=4)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
for latents, text in loader:
    noise = torch.randn_like(latents)
    times = torch.randint(1000, (len(latents),), device=latents.device)
    guess = unet(scheduler.add_noise(latents, noise, times), times, text).sample
    accelerator.backward(torch.nn.functional.mse_loss(guess.float(), noise))
    optimizer.step()
    optimizer.zero_grad()
