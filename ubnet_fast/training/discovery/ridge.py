"""Ridge regression as a classifier. It has a closed form for what it would say of an image that it had not seen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ubnet_fast.training.engine.standardise import Standardise
from ubnet_fast.training.errors import TrainingError

_ROWS, _COLUMNS = 1024, 512  # that are widened at a time
_BAND = 256  # rows of a triangle that one product fills


def balancing(groups: Tensor, within: Tensor | None = None) -> Tensor:
    """[N]: weights with a sum of 1, and the same sum in every group. In a group they are equal, or go as `within`."""
    weights = (1 if within is None else within) / groups.bincount(within)[groups]
    return weights / weights.sum()


def standardiser(vectors: Tensor, channels: Sequence[int]) -> Standardise:
    """It centres each level's part, and gives it a mean squared length near 1."""
    variance, mean = both = torch.empty(2, vectors.shape[1], dtype=torch.float64)
    for part, own in zip(vectors.split(_COLUMNS, dim=1), both.split(_COLUMNS, dim=1), strict=True):
        own[:] = torch.stack(torch.var_mean(part.float(), dim=0, correction=0))
    if not mean.isfinite().all():
        raise TrainingError("the backbone gives features that are NaN or infinite; check its weights")
    standardise, widths = Standardise.of(mean, variance + mean**2, channels), torch.tensor(channels)
    standardise.scale *= widths.repeat_interleave(widths).sqrt()
    return standardise


def standardised(vectors: Tensor, channels: Sequence[int]) -> list[Tensor]:
    return list(standardiser(vectors, channels)(vectors).split(list(channels), dim=1))


def regression(inputs: Tensor, outputs: Tensor, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """In float64: the coefficients [D + 1, K], the intercept last, and the Cholesky factor of the normal equations."""
    width = inputs.shape[1] + 1
    moments, products = penalty * torch.eye(width).double(), torch.zeros(width, outputs.shape[1]).double()
    for x, y, w in _chunks(inputs, outputs, weights):
        moments += (w * x).T @ x
        products += (w * x).T @ y
    factor = torch.linalg.cholesky(moments)
    return torch.cholesky_solve(products, factor), factor


def wide_regression(inputs: Tensor, outputs: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """The coefficients of `regression`, from a system of the rows' number where that is the smaller."""
    if len(inputs) > inputs.shape[1]:
        return regression(inputs, outputs, weights, penalty)[0]
    # In place and on one triangle, for a third of the memory and half of the arithmetic.
    system, parts = torch.diag((penalty / weights).float()).add_(1), inputs.split(_COLUMNS, dim=1)
    for part in map(Tensor.float, parts):
        for row in range(0, len(part), _BAND):
            system[row : row + _BAND, row:].addmm_(part[row : row + _BAND], part[row:].T)
    factor = torch.linalg.cholesky(system.T, out=system.T)
    halfway = torch.linalg.solve_triangular(factor, outputs.float(), upper=False)
    duals = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    coefficients = duals.sum(dim=0).double().repeat(inputs.shape[1] + 1, 1)
    for part, own in zip(parts, coefficients[:-1].split(_COLUMNS), strict=True):
        own[:] = part.float().T @ duals
    return coefficients


def weighted_sample(weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most `count` rows, and weights under which they stand for all (priority sampling; Duffield et al., 2007).

    >>> rows, weights = weighted_sample(torch.tensor([0.5] + [0.001] * 500), 100)
    >>> int(rows[0]), float(weights[0]), round(float(weights[1:].sum()), 1)
    (0, 0.5, 0.5)
    """
    if len(weights) <= count:
        return torch.arange(len(weights)), weights
    priorities, rows = (weights / (1 - torch.rand(len(weights), generator=torch.Generator().manual_seed(0)))).topk(
        count + 1
    )
    rows = rows[:-1].sort().values
    return rows, weights[rows].maximum(priorities[-1])


def left_out(inputs: Tensor, outputs: Tensor, weights: Tensor, penalty: float, units: Tensor | None = None) -> Tensor:
    """[N, K]: for each row, the prediction of the weighted ridge regression on the rows of all other units."""
    (coefficients, factor), predictions = regression(inputs, outputs, weights, penalty), torch.empty(outputs.shape)
    for rows in _together(torch.arange(len(inputs)) if units is None else units):
        x, y, w = _design(inputs[rows]), outputs[rows].double(), weights[rows, None]
        whitened = torch.linalg.solve_triangular(factor.T, x.flatten(0, 1), upper=True, left=False).view(x.shape)
        fitted, (size, width) = x @ coefficients, x.shape[1:]
        pull = w * (y - fitted)
        # The fit without a unit follows from a system of the unit's size, or else of the features' width.
        if size <= width:
            hat = whitened @ whitened.mT
            change = torch.linalg.solve(torch.eye(size) - hat * w.mT, hat @ pull)
        else:
            change = whitened @ torch.linalg.solve(torch.eye(width) - whitened.mT @ (w * whitened), whitened.mT @ pull)
        predictions[rows] = (fitted - change).float()
    return predictions


def class_logits(
    levels: Sequence[Tensor], targets: Tensor, penalty: float = 1e-3, units: Tensor | None = None
) -> Tensor:
    """[N, K]: left-out logits from standardised levels, with the classes balanced and the scale that fits best."""
    inputs, wanted = torch.cat(list(levels), dim=1), F.one_hot(targets).float()
    outputs = left_out(inputs, wanted, balancing(targets), penalty * len(levels), units)
    return best_scale(outputs, targets, torch.logspace(-1, 2, 31)) * outputs


def best_scale(logits: Tensor, targets: Tensor, scales: Tensor) -> float:
    """The one with the least class-balanced loss."""
    weights = balancing(targets)
    return min(scales.tolist(), key=lambda x: float(weights @ F.cross_entropy(x * logits, targets, reduction="none")))


def balanced_error(logits: Tensor, targets: Tensor) -> float:
    return float(balancing(targets) @ (logits.argmax(dim=1) != targets).float())


def margins(logits: Tensor, targets: Tensor) -> Tensor:
    """[N]: the log odds of each row's target."""
    own = targets[:, None]
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).logsumexp(dim=1)


def _chunks(inputs: Tensor, outputs: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for x, y, w in zip(inputs.split(_ROWS), outputs.split(_ROWS), weights[:, None].split(_ROWS), strict=True):
        yield _design(x), y.double(), w


def _design(inputs: Tensor) -> Tensor:
    return F.pad(inputs, (0, 1), value=1).double()


def _together(units: Tensor) -> Iterator[Tensor]:
    """All rows, in batches [units, rows of each] of units that have one size."""
    _, numbers, sizes = units.unique(return_inverse=True, return_counts=True)
    order = numbers.argsort(stable=True)
    for size in sizes.unique().tolist():
        yield from order[sizes[numbers[order]] == size].view(-1, size).split(max(_ROWS // size, 1))
