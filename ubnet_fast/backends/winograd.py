"""A frozen backbone's 3×3 convolutions in float32, by csrc/cpu/winograd.h. They have no gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ubnet_fast.backends import cpu

_PATCH = 4  # outputs a side
_FEWEST_CHANNELS = 32  # With fewer, the transforms take back most of what the products save.


def suits(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether it computes this layer faster than oneDNN. The batch has no say, so that it cannot change a result."""
    height, width = x.shape[2:]
    plain = (conv.kernel_size, conv.padding, conv.stride, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    covered = _PATCH**2 * math.ceil(height / _PATCH) * math.ceil(width / _PATCH)
    return (
        plain
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and 2 * height * width >= covered
        and cpu.status().available
        and cpu.instruction_set != "baseline"
        and all(n >= _FEWEST_CHANNELS and n % cpu.extension.PADDING == 0 for n in conv.weight.shape[:2])
    )


def packed(weight: Tensor) -> Tensor:
    return weight.unflatten(0, (-1, cpu.extension.PADDING)).movedim(1, -1).contiguous()


def convolve(x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *, relu: bool) -> Tensor:
    """conv(x) + bias + shortcut, in channels_last. The `weight` is `packed`."""
    (images, inputs, height, width), outputs, last = x.shape, len(bias), torch.channels_last
    if weight.shape != (outputs // cpu.extension.PADDING, inputs, 3, 3, cpu.extension.PADDING):
        raise ValueError(f"a weight of shape {list(weight.shape)} does not take {inputs} channels to {outputs}")
    output = torch.empty(images, outputs, height, width, dtype=torch.float32, device="cpu", memory_format=last)
    x, weight, bias = x.float().contiguous(memory_format=last), weight.float().contiguous(), bias.float().contiguous()
    if shortcut is not None:
        shortcut = shortcut.float().expand_as(output).contiguous(memory_format=last)
    if output.numel():
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (x, weight, bias, shortcut, output))
        sizes = images, height, width, inputs, outputs
        cpu.extension.convolve(cpu.instruction_set, cpu.threads(), *sizes, *addresses, relu)
    return output
