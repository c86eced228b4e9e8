"""A transformer encoder under torch.compile."""

import torch
from torch import nn

model = nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), 2).cuda()
optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model)
for _ in range(1000):
    with torch.autocast("cuda", torch.bfloat16):
        loss = compiled(torch.randn(8, 2048, 1024, device="cuda")).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
