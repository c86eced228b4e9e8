"""ResNet-50 (He et al., 2015, with the stride on the 3×3 convolution), as an entry file for `fitcheck profile`."""

import torch
from torch import nn


def conv_norm(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.reduce, self.reduce_norm = conv_norm(inputs, width, 1)
        self.mix, self.mix_norm = conv_norm(width, width, 3, stride)
        self.expand, self.expand_norm = conv_norm(width, 4 * width, 1)
        self.shortcut = (
            nn.Sequential(*conv_norm(inputs, 4 * width, 1, stride)) if inputs != 4 * width else nn.Identity()
        )

    def forward(self, x):
        y = self.reduce_norm(self.reduce(x)).relu_()
        y = self.mix_norm(self.mix(y)).relu_()
        y = self.expand_norm(self.expand(y))
        return y.add_(self.shortcut(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.stem, self.stem_norm = conv_norm(3, 64, 7, stride=2)
        self.blocks = nn.Sequential()
        inputs = 64
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for index in range(count):
                self.blocks.append(Bottleneck(inputs, width, stride=2 if index == 0 and width > 64 else 1))
                inputs = 4 * width
        self.head = nn.Linear(inputs, classes)

    def forward(self, images):
        x = nn.functional.max_pool2d(self.stem_norm(self.stem(images)).relu_(), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))


def model_provider():
    return ResNet50().cuda()


def input_provider(batch_size=16):
    return torch.randn(batch_size, 3, 224, 224).cuda(), torch.randint(1000, (batch_size,)).cuda()


def iteration_provider(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def iteration(images, labels):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return iteration
