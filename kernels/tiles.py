"""The table of tile sizes, which `python -m bench.sweep` rewrites offline.

Tuning at run time would stall the first step, break the capture of a CUDA graph, and let the order of sums, and so the
bits of a result, differ from run to run.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch

Tiles = Mapping[str, int]

PATH = Path(__file__).with_suffix(".json")

# TABLE[launch][regime]
TABLE: dict[str, dict[str, dict[str, int]]] = json.loads(PATH.read_text())

# Up to about here a launch is bound by latency and wants many small programs, and beyond it by bandwidth.
SMALL_BATCH = 128


def regime(dtype: torch.dtype, batch: int) -> str:
    return f"{8 * dtype.itemsize}-bit, {'small' if batch <= SMALL_BATCH else 'large'} batch"
