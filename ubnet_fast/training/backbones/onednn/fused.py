"""Each convolution with its batch norm, its shortcut and its activation, as one call of oneDNN or of `winograd`.

oneDNN's are the operators that torch.compile emits on a CPU, without the minute that it takes to get there.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ubnet_fast.backends import winograd
from ubnet_fast.training.backbones.onednn.rounding import Scale, rounded, to_bytes
from ubnet_fast.training.backbones.onednn.traced import Traced

_ACTIVATIONS: dict[type, tuple[str, list[float]]] = {
    nn.ReLU: ("relu", []),
    nn.ReLU6: ("hardtanh", [0.0, 6.0]),
    nn.SiLU: ("swish", []),
    nn.Hardswish: ("hardswish", []),
}
_FEWEST_CHANNELS = 16  # of a group; fewer are bound by memory, and suffer the most from rounding


class Convolution(nn.Module):
    """activation(conv(x) + shortcut), in `dtype`. Its weights are laid out at the first call."""

    def __init__(self, source: nn.Conv2d) -> None:
        super().__init__()
        self.source, self.dtype = source, torch.float32
        self.scale = torch.ones(source.out_channels)
        self.bias = 0 * self.scale if source.bias is None else source.bias.detach()
        self.activation: tuple[str, list[float]] = "none", []
        self.takes: Scale | None = None  # in int8, that of the input
        self.gives: Scale | None = None  # of the output, if that is bytes
        self.adds: Scale | None = None  # of the shortcut, which then is bytes too
        self._packed: Any = None
        self._for_winograd: Tensor | None = None

    def fold(self, norm: nn.BatchNorm2d) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        self.scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.bias = (self.bias - norm.running_mean) * self.scale + norm.bias

    def to_bfloat16(self) -> None:
        self.dtype, self._packed, self._for_winograd = torch.bfloat16, None, None

    @property
    def suits_int8(self) -> bool:
        return self.source.groups == 1 or self.source.weight.shape[1] >= _FEWEST_CHANNELS

    def to_int8(self, low: Tensor, high: Tensor, mean: Tensor) -> None:
        """For inputs whose channels have these statistics. The range holds 0, which the padding needs."""
        step = (high.max() - low.min()).item() / 255 or 1.0
        self.takes, self._packed, self._for_winograd = Scale(step, round(-low.min().item() / step)), None, None
        self._whole, self._steps = rounded(weight := self._weight())
        # What rounding the weights takes from the mean output goes back into the bias (Nagel et al., 2019).
        lost = (weight - self._whole * self._steps.view(-1, 1, 1, 1)).sum(dim=(2, 3), keepdim=True)
        self.bias = self.bias + F.conv2d(mean.view(-1, 1, 1), lost, groups=self.source.groups).flatten()

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if self.takes:
            return self._in_int8(x, shortcut, *self.takes)
        if self.dtype == torch.float32 and self.activation[0] in ("none", "relu") and winograd.suits(self.source, x):
            if self._for_winograd is None:
                self._for_winograd = winograd.packed(self._weight())
            return winograd.convolve(x, self._for_winograd, self.bias, shortcut, relu=self.activation[0] == "relu")
        onednn, conv, x, bias = torch.ops.mkldnn, self.source, x.to(self.dtype), self.bias.to(self.dtype)
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        if self._packed is None:
            self._packed = onednn._reorder_convolution_weight(self._weight().to(self.dtype), *geometry, x.shape)
        if shortcut is None:
            return onednn._convolution_pointwise(x, self._packed, bias, *geometry, *self.activation, None)
        after = "relu" if self.activation[0] == "relu" else None
        return onednn._convolution_pointwise.binary(
            x, shortcut.to(self.dtype), self._packed, bias, *geometry, "add", None, after, [], None
        )

    def _in_int8(self, x: Tensor, shortcut: Tensor | None, step: float, zero: int) -> Tensor:
        onednn, conv = torch.ops.onednn, self.source
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        if self._packed is None:
            packed = onednn.qconv_prepack(self._whole, self._steps, step, zero, *geometry, x.shape)
            self._packed = packed, self._steps, torch.zeros(len(self._steps), dtype=torch.int64)
        given = x if x.dtype == torch.uint8 else to_bytes(x, step, zero), step, zero, *self._packed
        result = (*self.gives, None) if self.gives else (1.0, 0, torch.float32)
        if shortcut is None:
            return onednn.qconv2d_pointwise(*given, self.bias, *geometry, *result, *self.activation, None)
        if self.adds:
            total = shortcut.clone(memory_format=torch.channels_last)  # The result overwrites it.
            after = *self.adds, "sum", 1.0, *self.activation, None
            return onednn.qconv2d_pointwise.binary(*given, total, self.bias, *geometry, *result, *after)
        y = onednn.qconv2d_pointwise(*given, self.bias, *geometry, *result, "none", [], None).add_(shortcut)
        return y.relu_() if self.activation[0] == "relu" else y

    def _weight(self) -> Tensor:
        weight = self.source.weight.detach()
        return weight if (self.scale == 1).all() else weight * self.scale.view(-1, 1, 1, 1)


def fuse(traced: Traced) -> dict[fx.Node, Convolution]:
    """Rewrite the graph. A result that anything else reads, such as a tap, is never fused away."""
    fused = {}
    for node in list(traced.graph.nodes):
        source = traced.layer(node)
        if type(source) is not nn.Conv2d or source.padding_mode != "zeros" or isinstance(source.padding, str):
            continue
        fused[node] = conv = Convolution(source)
        node.target = traced.named(conv)
        norm = traced.layer(user := _only_user(node))
        if user and type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats:
            conv.fold(norm)
            _absorb(node, user)
        user = _only_user(node)
        summed = user.all_input_nodes if user and user.target in (operator.add, operator.iadd) else []
        if user and len(summed) == 2 and all(x.op != "get_attr" for x in summed):  # A constant would broadcast.
            node.args = *node.args, next(x for x in summed if x is not node)
            user.prepend(node)  # by when the shortcut has been computed
            _absorb(node, user)
        kind = type(traced.layer(user := _only_user(node)))
        if user and (kind is nn.ReLU or (kind in _ACTIVATIONS and len(node.args) == 1)):
            conv.activation = _ACTIVATIONS[kind]
            _absorb(node, user)
    return fused


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _absorb(node: fx.Node, user: fx.Node) -> None:
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)
