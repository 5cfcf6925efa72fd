"""Two heads and a linear model, each fitted against the shortcut, and mixed as the bias labels at hand allow: none,
a few or all.

docs/debiasing.md gives the reasons, and docs/results.md the gains and the losses.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ubnet_fast.data import Table
from ubnet_fast.metrics import UNKNOWN
from ubnet_fast.training.backbones.capacity import release_freed
from ubnet_fast.training.backbones.outputs import Features, Shapes
from ubnet_fast.training.discovery.biases import combined, infer_biases
from ubnet_fast.training.discovery.conflicts import distinctness, shortcut_logits
from ubnet_fast.training.discovery.ridge import (
    balanced_error,
    balancing,
    standardiser,
    weighted_sample,
    wide_regression,
)
from ubnet_fast.training.engine.fitting import Fitting
from ubnet_fast.training.errors import TrainingError
from ubnet_fast.training.methods.core.blending import Blend, blend
from ubnet_fast.training.methods.core.method import Method
from ubnet_fast.training.methods.core.networks import HeadMethod
from ubnet_fast.training.settings import Settings, setting

FEWEST_LABELS = 20

_CAUTION = 0.5, 0.7  # the share of the shortcut's logits that the cautious head is given, by the evidence's strength
_BOLD_STEPS, _BOLD_EPOCHS = 190, 4  # the least of each; soon after, a head knows the rare images by heart
# Mixtures, as the shares of the cautious head, the bold one and the linear model.
_BOLDER = [(1 - n / 8, n / 16, n / 16) for n in range(9)]
_LINEAR, _FEW_STEPS = (0.0, 0.0, 1.0), 300  # for data on which the heads get too few steps
_LEEWAY = 0.25  # what may be taken from the cautious head's share, however weak the evidence
_GRID = 3  # the linear model sees so many cells a side
_PENALTY = 1.25e-3
_MOST_ROWS = 4096  # for a linear model that has more features than that
_AT_ONCE = 256  # rows in float32
_POOR = 0.4  # of the errors of guessing


class Evidence(NamedTuple):
    """Of the shortcut."""

    logits: Tensor  # [N, K]: the log probability of each class, by a training image's shortcut alone
    weights: Tensor  # [N]: high where a training image goes against its shortcut
    residual: float  # the share of the shortcut's guess that is taken out of the linear model's targets
    strength: float  # from 0, where the shortcut may be the class itself, to 1
    val_groups: Tensor | None = None  # [N of val]: weights that balance the groups, if the bias is known


class Auto(Method):
    places: Tensor

    @dataclass(frozen=True)
    class Options:
        budget: float = setting(0.01, "the accuracy on val that it may give up for a bolder mixture", most=1)
        labels: bool = setting(True, "use the bias labels that train and val have")
        folds: int = setting(4, "folds for the cross-fitted verdict, which needs bias labels; 0 skips it", most=20)

    def __init__(self, shapes: Shapes, settings: Settings) -> None:
        super().__init__(shapes, settings)
        self.cautious, self.bold = HeadMethod(shapes, settings), HeadMethod(shapes, settings)
        self.register_buffer("places", _places(shapes.size), persistent=False)
        self.linear = nn.Linear(sum(shapes.channels) * self.places.shape[1], shapes.classes)

    @classmethod
    def grouped_split(cls, table: Table, settings: Settings) -> str | None:
        labelled = (name for name in ("train", "val") if table.splits[name].all_biases is not None)
        return next(labelled, None) if cls.options_in(settings).labels else None

    @classmethod
    def check(cls, table: Table, settings: Settings) -> None:
        if settings.balance_groups or settings.on:
            flag = "--on" if settings.on else "--balance-groups"
            raise TrainingError(f"--method auto chooses its own layers and weights; leave out {flag}")

    @classmethod
    def trials(cls, settings: Settings) -> list[dict[str, Any]]:
        return [{}]

    def forward(self, features: Features) -> Tensor:
        return self._candidates(features).sum(dim=1)

    def fit(self, fitting: Fitting) -> None:
        targets, vectors = fitting.train.targets, fitting.collect("train", Features.means)
        evidence = self._by_labels(fitting, vectors) or self._by_features(fitting, vectors)
        keep: dict[str, Any] = {} if self.options.labels else {"select": "last"}

        caution = _CAUTION[0] + evidence.strength * (_CAUTION[1] - _CAUTION[0])
        self.cautious.remember("offsets", caution * evidence.logits + (targets.bincount() / len(targets)).log())
        with self.cautious.standardised(fitting):
            fitting.minimise(self.cautious, "auto-cautious", **keep)

        self.bold.remember("offsets", evidence.logits)
        self.bold.remember("weights", len(targets) * balancing(targets))
        epochs = max(_BOLD_EPOCHS, math.ceil(_BOLD_STEPS * self.settings.batch_size / len(targets)))
        with self.bold.standardised(fitting):
            fitting.minimise(self.bold, "auto-bold", epochs=min(epochs, self.settings.epochs), **keep)

        self.to(fitting.world.device)
        self._fit_linear(fitting, evidence)
        self._keep(self._chosen(fitting, evidence))

    def _by_labels(self, fitting: Fitting, vectors: Tensor) -> Evidence | None:
        if not self.options.labels or (biases := joined_biases(fitting)) is None:
            return None
        targets, count = torch.cat([fitting.train.targets, fitting.val.targets]), len(vectors)
        columns = [column for column in biases.T if _shows_groups(column, targets)]
        if not columns:
            if given := int((biases != UNKNOWN).any(dim=1).sum()):
                fitting.note(
                    f"Auto leaves out the {given:,} bias labels: it needs {FEWEST_LABELS}, and a class in which they "
                    "differ."
                )
            return None
        given = int((torch.stack(columns) != UNKNOWN).any(dim=0).sum())
        rest = f", and infers the other {len(targets) - given:,} from the features" * (given < len(targets))
        several = f" in {len(columns)} of the {biases.shape[1]} columns" * (biases.shape[1] > 1)
        fitting.note(f"Auto uses the bias labels of {given:,} images of train and val{several}{rest}.")
        vectors = torch.cat([vectors, fitting.collect("val", Features.means)])
        chances = [infer_biases(vectors, targets, x, self.shapes.channels, joined_units(fitting)) for x in columns]
        logits, weights = combined([x[:count] for x in chances], targets[:count])
        return Evidence(logits, weights, 0.4, 1, combined([x[count:] for x in chances], targets[count:])[1])

    def _by_features(self, fitting: Fitting, vectors: Tensor) -> Evidence:
        targets = fitting.train.targets
        logits = shortcut_logits(vectors, targets, self.shapes.channels, fitting.train.units)
        against, strength = int((logits.argmax(dim=1) != targets).sum()), distinctness(logits, targets)
        if self.options.labels:  # Otherwise the caller has groups, and deals with the bias in another way.
            weak = " Those may be merely hard, so it corrects little; bias labels would let it do more."
            fitting.note(
                "Without bias labels, auto assumes that what simple models learn is the shortcut. "
                f"They get {against:,} of {len(targets):,} training images wrong.{weak * (strength < 0.5)}"
            )
        if self.settings.base_epochs:
            fitting.note("Fine-tuning on these images hides the rare ones from auto. Try --base-epochs 0 too.")
        doubt = 1 - logits.gather(1, targets[:, None])[:, 0].exp()
        return Evidence(logits, balancing(targets, doubt + 0.04), 0.3, strength)

    @torch.no_grad()
    def _fit_linear(self, fitting: Fitting, evidence: Evidence) -> None:
        """A ridge regression is too stiff to learn single images, so their weights keep their effect."""
        widths = [channels * self.places.shape[1] for channels in self.shapes.channels]
        most = _MOST_ROWS if sum(widths) > _MOST_ROWS else len(evidence.weights)
        rows, weights = weighted_sample(evidence.weights, most)
        inputs = fitting.collect("train", lambda features: self._pooled(features).bfloat16(), rows)
        standardise = standardiser(inputs, widths)
        standardise.scale *= len(widths) ** 0.5
        for part in inputs.split(_AT_ONCE):
            part[:] = standardise(part)
        wanted = F.one_hot(fitting.train.targets) - evidence.residual * evidence.logits.exp()
        release_freed()  # The next line is the peak of a large run.
        coefficients = wide_regression(inputs, wanted[rows], weights, _PENALTY)
        self.linear.load_state_dict({"weight": coefficients[:-1].T, "bias": coefficients[-1]})
        standardise.to(fitting.world.device).fold_into(self.linear)

    def _chosen(self, fitting: Fitting, evidence: Evidence) -> Blend:
        logits, targets = fitting.collect("val", self._candidates).transpose(0, 1), fitting.val.targets
        weights = balancing(targets) if evidence.val_groups is None else evidence.val_groups
        # Where val shares the shortcut, heads that are well trained against it lose there to a model that keeps it.
        steps = self.settings.epochs * len(fitting.train) / self.settings.batch_size
        tried = [*_BOLDER, _LINEAR] if steps < _FEW_STEPS or evidence.val_groups is not None else _BOLDER
        blends = {shares: blend(logits, torch.tensor(shares), targets, weights) for shares in tried}
        best = max(blends, key=lambda shares: blends[shares].score)
        self._check_fit(fitting, torch.tensordot(blends[best].factors, logits, dims=1) + blends[best].intercepts)
        # Val has too few rare images to show a gain, but it can bound the price.
        least, limit = blends[best].score - self.options.budget, _LEEWAY + evidence.strength * (1 - _LEEWAY)
        allowed = [shares for shares in _BOLDER if 1 - shares[0] <= limit and blends[shares].score >= least]
        shares, over = allowed[-1] if allowed else best, "classes" if evidence.val_groups is None else "groups"
        why = (
            f"the boldest that the evidence allows within {self.options.budget:.1%} of the"
            if allowed
            else "the one with the"
        )
        blind = evidence.val_groups is None and self.options.labels
        fitting.note(
            f"Auto gives {shares[0]:.0%} to a cautious head, {shares[1]:.0%} to a bold head and {shares[2]:.0%} to a "
            f"reweighted linear model. This mixture is {why} best accuracy over the {over} of val."
            + " Only images with bias labels can show whether it relies less on a bias."
            * blind
        )
        return blends[shares]

    def _check_fit(self, fitting: Fitting, logits: Tensor) -> None:
        """Only where val is large enough to be fairly sure."""
        targets, guessing = fitting.val.targets, 1 - 1 / self.shapes.classes
        errors = balanced_error(logits, targets)
        if not self.settings.base_epochs and errors - float(balancing(targets).norm()) / 2 > _POOR * guessing:
            fitting.note(
                f"The frozen features fit these images badly: class-balanced accuracy on val is {1 - errors:.0%}, and "
                f"guessing gives {1 - guessing:.0%}. Try a larger --image-size or a stronger --backbone, such as "
                "hf:facebook/dinov2-small. For images unlike photographs, fine-tune with --base-epochs 5, which also "
                "learns more of a shortcut."
            )

    @torch.no_grad()
    def _keep(self, chosen: Blend) -> None:
        layers = [(x.head.classifier_weight, x.head.classifier_bias) for x in (self.cautious, self.bold)]
        for factor, layer in zip(chosen.factors.tolist(), [*layers, self.linear.parameters()], strict=True):
            for parameter in layer:
                parameter.mul_(factor)
        self.linear.bias.add_(chosen.intercepts.to(self.linear.bias))

    def _candidates(self, features: Features) -> Tensor:
        """[B, 3, K]."""
        return torch.stack(
            [self.cautious(features), self.bold(features), self.linear(self._pooled(features))], dim=1
        ).float()

    def _pooled(self, features: Features) -> Tensor:
        """[B, ΣC_l · places]."""
        # In this order the product reads a channels_last map as it lies.
        return torch.cat([(self.places.T @ x.flatten(2).mT.float()).mT for x in features.levels], dim=1).flatten(1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any) -> None:
        """Some stored runs have a linear model of the channels' means alone."""
        weight = state_dict.get(key := f"{prefix}linear.weight")
        if weight is not None and weight.shape[1] == sum(self.shapes.channels):
            state_dict[key] = F.pad(weight[..., None], (0, self.places.shape[1] - 1)).flatten(1)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


def _places(size: int) -> Tensor:
    """[size², places]: from a map to its mean, and to that of each cell of a coarse grid."""
    maps = torch.eye(size**2).view(-1, size, size)
    return torch.cat([F.adaptive_avg_pool2d(maps, side).flatten(1) for side in sorted({1, min(size, _GRID)})], dim=1)


def joined_biases(fitting: Fitting) -> Tensor | None:
    """[N, bias columns] of train and then val, if either has any."""
    splits = fitting.train, fitting.val
    widths = [x.all_biases.shape[1] for x in splits if x.all_biases is not None]
    if not widths:
        return None
    return torch.cat(
        [torch.full((len(x), widths[0]), UNKNOWN) if x.all_biases is None else x.all_biases for x in splits]
    )


def joined_units(fitting: Fitting) -> Tensor:
    """Of train and then val."""
    train, val = fitting.train, fitting.val
    if train.units is None or val.units is None:
        return torch.arange(len(train) + len(val))
    return torch.cat([train.units, val.units])


def _shows_groups(biases: Tensor, targets: Tensor) -> bool:
    groups = torch.stack([targets, biases], dim=1)[biases != UNKNOWN]
    return len(groups) >= FEWEST_LABELS and len(groups.unique(dim=0)) > len(groups[:, 0].unique())
