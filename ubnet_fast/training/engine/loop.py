"""The one training loop, which both stages and every method share.

An epoch is a function of the settings and of the checkpoint before it: its batches, its augmentation, its dropout and
its learning rates are all derived from its number. That is why a resumed run equals an unbroken one.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ubnet_fast.training.engine.learner import Batch, Examples, Learner
from ubnet_fast.training.engine.optimizers import create_optimizer, learning_rate, state_of
from ubnet_fast.training.engine.replay import ReplayedStep
from ubnet_fast.training.engine.world import World
from ubnet_fast.training.settings import Settings

_CHECK_EVERY = 50  # steps between looks at the loss. A look waits for a GPU, which gets one only at the end

Order = Callable[[torch.Generator], Tensor]  # the rows of an epoch


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


class Loop:
    """The epochs of one learner, from its start or from `saved`, which `state` gave."""

    def __init__(
        self, learner: Learner, train: Examples, order: Order, settings: Settings, world: World, saved: dict[str, Any]
    ) -> None:
        self._learner, self._train, self._order, self._settings, self._world = learner, train, order, settings, world
        self._optimizer = create_optimizer(learner, settings)
        if "optimizer" in saved:
            learner.load_state_dict(saved["latest"])
            self._optimizer.load_state_dict(saved["optimizer"])
        self._objective = world.parallel(_Objective(learner))
        self._fused = self._replayed = None
        if world.size == 1:  # Neither has gradients to average with those of other processes.
            self._fused = learner.fused_step(self._optimizer, train)
            if not self._fused and learner.replayable and world.device.type == "cuda":
                self._replayed = ReplayedStep(learner, self._optimizer, world.device)

    def state(self) -> dict[str, Any]:
        return {"optimizer": state_of(self._optimizer)}

    def epoch(self, name: str, epoch: int, advance: Callable[[int], None]) -> float:
        """The mean loss of its images. It stops early if that is not finite."""
        world, seed = self._world, derived_seed(self._settings.seed, name, epoch)
        torch.manual_seed(seed + 1 + world.rank)
        batches = self._batches(seed)
        own, images = [batch[world.rank :: world.size] for batch in batches], sum(map(len, batches))
        losses = map(self._fused, own) if self._fused else self._steps(batches, own, epoch, seed)
        total, mean = torch.zeros((), device=world.device), 0.0
        self._objective.train()
        for step, batch in enumerate(batches):
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate(self._settings, epoch + step / len(batches))
            total.add_(next(losses), alpha=len(own[step]) / images)
            advance(len(self._train) * (step + 1) // len(batches) - len(self._train) * step // len(batches))
            if (total.is_cpu and step % _CHECK_EVERY == 0) or batch is batches[-1]:
                mean = sum(world.gather(total.item()))
                if not math.isfinite(mean):
                    return mean
        self._share(batches)
        return mean

    def _batches(self, seed: int) -> tuple[Tensor, ...]:
        """Of nearly equal size: a short last batch would upset batch norm, and leave some process with nothing."""
        rows = self._order(torch.Generator().manual_seed(seed))
        steps = min(math.ceil(len(rows) / self._settings.batch_size), len(rows) // (2 * self._world.size))
        return rows.tensor_split(steps)

    def _steps(self, batches: Sequence[Tensor], own: list[Tensor], epoch: int, seed: int) -> Iterator[Tensor]:
        """Each loss that is asked for takes a step."""
        world, train = self._world, self._train
        columns = torch.arange(len(train)), train.targets, train.biases
        rows, targets, biases = (_by_batch(column, own, world.device) for column in columns)
        for step, inputs in enumerate(train.source.read(own, seed)):
            progress = (epoch + step / len(own)) / self._settings.epochs
            batch = Batch(rows[step], inputs, targets[step], biases[step], epoch, progress)
            if self._replayed:
                yield self._replayed(batch)
                continue
            self._optimizer.zero_grad()
            loss = self._objective(batch)
            # The processes' gradients are averaged, and their parts of a batch may differ by an image.
            (loss if world.size == 1 else loss * (world.size * len(own[step]) / len(batches[step]))).backward()
            self._optimizer.step()
            yield loss.detach()

    def _share(self, batches: Sequence[Tensor]) -> None:
        """An image's state comes from the process that saw it last, and running statistics from the leader."""
        world = self._world
        if world.size == 1:
            return
        seen_by = torch.zeros(len(self._train), dtype=torch.int64)
        for batch in batches:
            seen_by[batch] = torch.arange(len(batch)) % world.size
        for values in self._learner.remembered().values():
            if values.shape[:1] == seen_by.shape:
                values.copy_(torch.stack(world.gather(values.cpu()))[seen_by, torch.arange(len(seen_by))])
        world.share_buffers(self._learner)


class _Objective(nn.Module):
    """DistributedDataParallel sees only what goes through `forward`."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    def forward(self, batch: Batch) -> Tensor:
        return self.learner.loss(batch)


def _by_batch(column: Tensor | None, batches: list[Tensor], device: torch.device) -> list[Any]:
    """One copy to the device an epoch."""
    if column is None:
        return [None] * len(batches)
    return list(column[torch.cat(batches)].to(device, non_blocking=True).split([len(batch) for batch in batches]))
