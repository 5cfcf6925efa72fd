"""Tensors on disk, which are read without running code from them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ubnet_fast.data import files
from ubnet_fast.training.errors import TrainingError

SUFFIX = ".ubnet.pt"


@dataclass(frozen=True)
class Checkpoints:
    """A folder with a file for each thing that a run has trained.

    It lists what it writes, so that no file of the user's is taken for a checkpoint and deleted.
    """

    folder: Path

    def path(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    @property
    def index(self) -> Path:
        return self.folder / ".written"

    def write(self, name: str, checkpoint: dict[str, Any]) -> None:
        if not self.path(name).exists():
            self.enter([self.path(name)])
        content = io.BytesIO()
        torch.save(checkpoint, content)
        files.write(self.path(name), content.getbuffer())

    def enter(self, paths: Iterable[Path]) -> None:
        self.folder.mkdir(exist_ok=True)
        with files.naming(self.index), self.index.open("a", encoding="utf-8") as index:
            index.writelines(f"{path.name}\n" for path in paths)

    def saved(self) -> list[Path]:
        """The base's comes last. Without the list, as in a run of an earlier release, the suffix tells them."""
        found = list(self.folder.glob(f"*{SUFFIX}"))
        if self.index.exists():
            names = self.index.read_text("utf-8").splitlines()
            found = [path for path in found if path.name in names]
        return sorted(found, key=self.path("base").__eq__)


def serialised(state: Mapping[str, Tensor]) -> bytes:
    dense = torch.contiguous_format
    return safetensors.torch.save({name: x.to("cpu", copy=True, memory_format=dense) for name, x in state.items()})


def read_tensors(path: Path) -> Any:
    """A safetensors file, or one from `torch.save` that holds nothing but tensors and plain values."""
    if not path.is_file():
        raise TrainingError(f"there is no file {path}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TrainingError(
            f"{path} holds something other than tensors and plain values, and loading that could run code; "
            "save the model's state_dict() alone"
        ) from error
    except Exception as error:  # each reader has errors of many kinds
        raise TrainingError(f"{path} is damaged, or is no checkpoint ({error})") from error
