"""Small backbones. `Tiny` yields the maps of `small.SHAPES`, so that a GPU reuses its kernels."""

import torch
from torch import nn

from ubnet_fast import UBNet


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.act = nn.ReLU(inplace=True)
        self.block = nn.Sequential(nn.Dropout(0.5), nn.Conv2d(4, 3, (2, 3)))
        self.classifier = nn.Linear(3, 5)

    def forward(self, images):
        return self.classifier(self.block(self.act(self.stem(images))).mean(dim=(2, 3)))


def tiny_images(target, batch=2):
    return torch.randn(batch, 3, 6, 6).to(target.device)


def tiny_model(target, backbone=None, **options):
    backbone = Tiny().to(target.device) if backbone is None else backbone
    options = {"taps": ["stem", "block"], "example_input": torch.zeros(1, 3, 6, 6), **options}
    return UBNet(backbone, 3, channels=4, size=3, backend=target.backend, **options)
