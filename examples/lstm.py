"""A two-layer LSTM language model, as an entry file for `fitcheck profile`."""

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 10_000, 512, 64


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states)


def model_provider():
    return LanguageModel().cuda()


def input_provider(batch_size=16):
    return (torch.randint(VOCABULARY, (batch_size, LENGTH + 1), device="cuda"),)


def iteration_provider(model):
    optimizer = torch.optim.Adam(model.parameters())

    def iteration(tokens):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return iteration
