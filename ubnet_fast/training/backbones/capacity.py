"""Whether a batch can fit in memory. Linux promises more than it has, and then kills the process without a word."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from pathlib import Path

import torch
from torch import Tensor, nn

from ubnet_fast.taps.tap import tensors
from ubnet_fast.training.backbones.origin import Origin
from ubnet_fast.training.errors import TrainingError

_ORDINARY = 128 * 256**2  # pixels in a batch; up to here it is not worth a second to look
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_memory(origin: Origin, size: int, batch: int, device: torch.device, *, trains: bool, narrow: bool) -> None:
    """Counts only what must be held at once, so it refuses nothing that would run. `narrow` values take two bytes."""
    if batch * size**2 <= _ORDINARY or not (room := capacity(device)):
        return
    needed = batch * (4 * 3 * size**2 + (2 if narrow else 4) * _values(origin, size, trains))
    if needed > room:
        raise TrainingError(
            f"{origin.name} needs at least {needed / 1e9:,.1f} GB for {batch} images of {size} px, and the "
            f"{'GPU' if device.type == 'cuda' else 'machine'} has {room / 1e9:,.1f} GB of memory; "
            f"use a smaller --image-size{' or --batch-size' if trains else ''}"
        )


def capacity(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError, ValueError):  # no container, or "max"
        limits.append(int(_CGROUP_LIMIT.read_text()))
    return min(limits)


def release_freed() -> None:
    """glibc keeps freed memory in pieces, each for the thread that freed it, which later work often cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _values(origin: Origin, size: int, trains: bool) -> int:
    """For one image: the most that a layer takes and gives; or in training, all that layers with weights take."""
    most, kept = 0, dict[int, Tensor]()

    def count(layer: nn.Module, args: object, output: object) -> None:
        nonlocal most
        most = max(most, sum({id(x): x.numel() for x in tensors([args, output])}.values()))
        if trains and any(weight.requires_grad for weight in layer.parameters()):
            kept.update({id(x): x for x in tensors(args)})

    # On the meta device nothing is allocated. A model that cannot run there is counted as far as it got.
    with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.device("meta"), torch.no_grad():
        backbone = origin.build(size, False).to("meta").eval()
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d | nn.LayerNorm):
                layer.register_forward_hook(count)
        backbone(torch.empty(1, 3, size, size))
    return max(most, sum(x.numel() for x in kept.values()))
