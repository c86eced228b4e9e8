"""A classifier under Lightning, which starts its own processes for two cards."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 8192), nn.ReLU(), nn.Linear(8192, 8192), nn.Linear(8192, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(batch_size):
    return DataLoader(TensorDataset(torch.ones(50_000, 256), torch.zeros(50_000, dtype=torch.long)), batch_size)


lightning.Trainer(devices=2, strategy="ddp", precision="bf16-mixed").fit(Classifier(), loader(512), loader(8192))
