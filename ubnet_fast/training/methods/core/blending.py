"""Mixtures of several models' logits, judged on the validation split."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ubnet_fast.training.engine.optimizers import created

_SOFTNESS = 0.15  # of the logits' deviation: images this near the boundary count in part, which steadies the score
_PRIOR = 10  # how firmly the intercepts stay at zero, in images
_SMOOTHING = 0.02  # keeps the scale finite where every image is right


class Blend(NamedTuple):
    """Its logits are Σ factors[m] · logits[m] + intercepts."""

    factors: Tensor  # [M]
    intercepts: Tensor  # [K]
    score: float  # a smoothed accuracy, under the images' weights


def blend(logits: Tensor, shares: Tensor, targets: Tensor, weights: Tensor) -> Blend:
    """Of M models' `logits` [M, N, K], each brought to one scale. The images' `weights` have a sum of 1.

    A head learns its training images by heart, whatever their weights, and then leans to the common classes. Only
    held-out images show that, so the scale and the intercepts are fitted here.
    """
    logits = logits - logits.mean(dim=2, keepdim=True)
    factors = shares / _deviation(logits)
    factors /= _deviation(torch.tensordot(factors, logits, dims=1))
    mixed = torch.tensordot(factors, logits, dims=1)
    scale, intercepts = _calibration(mixed, targets, weights)
    mixed, own = mixed + intercepts, targets[:, None]
    margins = mixed.gather(1, own)[:, 0] - mixed.scatter(1, own, -torch.inf).amax(dim=1)
    return Blend(scale * factors, scale * intercepts, float(weights @ torch.sigmoid(margins / _SOFTNESS)))


def _deviation(logits: Tensor) -> Tensor:
    deviation = logits.square().mean(dim=(-2, -1)).sqrt()
    return deviation.where(deviation > 0, 1)


@torch.enable_grad()
def _calibration(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    images, classes = logits.shape
    log_scale, intercepts = torch.zeros((), requires_grad=True), torch.zeros(classes, requires_grad=True)
    # An intercept would only learn that a class which the split lacks never occurs.
    free = [log_scale, intercepts] if len(targets.unique()) == classes else [log_scale]
    optimizer = created(torch.optim.LBFGS, free, max_iter=30, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        log_scale.grad = intercepts.grad = None
        scaled = log_scale.exp() * (logits + intercepts)
        losses = F.cross_entropy(scaled, targets, reduction="none", label_smoothing=_SMOOTHING)
        loss = weights @ losses + (_PRIOR * intercepts.square().sum() + log_scale**2 / 2) / images
        loss.backward()
        return loss

    optimizer.step(objective)
    return log_scale.detach().exp(), intercepts.detach()
