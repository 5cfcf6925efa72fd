"""`python -m bench.command.bare FILE BACKBONE SIZE IMAGES PRECISION JOB`: the seconds of the frozen backbone alone.

It is prepared as a run would prepare it, and warmed. Its batches lie ready on the device, and its features are dropped.
The job "direct" leaves every convolution to oneDNN.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ubnet_fast.backends import winograd
from ubnet_fast.cli.bench import timing
from ubnet_fast.training.backbones.network import Base
from ubnet_fast.training.backbones.onednn import prepared
from ubnet_fast.training.backbones.origin import published
from ubnet_fast.training.backbones.preprocessing import Preprocessing
from ubnet_fast.training.engine.source import in_order
from ubnet_fast.training.engine.world import World, find_device
from ubnet_fast.training.settings import Settings


@dataclass
class _Repeated:
    """A source that gives one batch for any rows."""

    pixels: Tensor

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, batches: Sequence[Tensor], seed: int | None = None) -> Iterator[Tensor]:
        return (self.pixels for _ in batches)


@torch.no_grad()
def seconds(backbone: str, size: int, images: int, precision: str) -> float:
    device, settings = find_device(None), Settings(backbone=backbone, precision=precision)
    base = Base(published(backbone).build(size, False), 2, settings, Preprocessing(size, False, [0.5] * 3, [0.25] * 3))
    frozen = prepared.Frozen(base.place(device).eval().compact(), prepared.preparation(precision, device, images, size))
    batches = in_order(torch.arange(images), World(device))
    pixels = torch.rand(len(batches[0]), size, size, 3, device=device).permute(0, 3, 1, 2)

    def run() -> None:
        for batch in batches:
            frozen(pixels[: len(batch)])

    if precision == "int8":
        base.calibration.copy_(prepared.calibration(base, _Repeated(pixels)))
    frozen(pixels)
    return timing.as_called(run, device)(1)


if __name__ == "__main__":
    out, backbone, size, images, precision, job = sys.argv[1:]
    if job == "direct":
        winograd.suits = lambda conv, x: False
    whole = seconds(backbone, int(size), int(images), precision)
    Path(out).write_text(json.dumps({"seconds": {"whole": whole}, "counts": {}}))
