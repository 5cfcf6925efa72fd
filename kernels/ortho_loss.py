"""The orthogonal loss and its gradient. W is a weight as L rows, and G = W·Wᵀ.

Every form is a function of G alone, so its gradient is D·W for an L×L matrix D, which the forward pass works out:

    "gram"      E = G − I       loss = ½ ΣE²    D = 2E
    "cosine"    E = cos − I     loss = ½ ΣE²    D_ij = 2 (E_ij − δ_ij Σ_k E_ik·cos_ik) / (n_i·n_j)
    "orthonet"  as "cosine" without E's diagonal, and times 2 / L²

where n_i = √G_ii and cos_ij = G_ij / (n_i·n_j).
A row of either memory format is a run of memory, and G does not depend on the order within a row.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ubnet_fast.kernels.common import load_tile, split, store_tile
from ubnet_fast.kernels.launch import Grid, Job

# Each entry of G is summed in this many parts, so that a few levels still fill the chip.
PARTS = 8

_LEAST_NORM = tl.constexpr(1e-12)  # as in torch.nn.functional.normalize


@triton.jit
def _gram(
    program: tl.tensor,
    batch: tl.tensor,
    weight: tl.tensor,
    partial: tl.tensor,  # [PARTS, L, L]
    LEVELS: tl.constexpr,
    LENGTH: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rest, j = split(program, LEVELS)
    part, i = split(rest, LEVELS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, LENGTH, PARTS * COLUMNS):
        column = first + part * COLUMNS + tl.arange(0, COLUMNS)
        left = tl.load(weight + i * LENGTH + column, column < LENGTH, other=0.0)
        right = tl.load(weight + j * LENGTH + column, column < LENGTH, other=0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(partial + program, tl.sum(total))


def gram(name: str, levels: int, length: int) -> Job:
    sizes = {"LEVELS": levels, "LENGTH": length, "PARTS": PARTS, "COLUMNS": 2048 if length > 8192 else 512}
    return Job.of(_gram, Grid(PARTS * levels * levels), name, f"partial_{name}", **sizes)


@triton.jit
def _one_penalty(
    partial: tl.tensor,
    mixing: tl.tensor,
    FORM: tl.constexpr,
    LEVELS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    level = tl.arange(0, TILE)
    g = tl.zeros((TILE, TILE), tl.float32)
    for part in tl.static_range(PARTS):
        g += load_tile(partial + part * LEVELS * LEVELS, level, level, LEVELS, LEVELS, LEVELS)
    diagonal = (level[:, None] == level[None, :]) & (level < LEVELS)[:, None]

    SCALE: tl.constexpr = 2 / (LEVELS * LEVELS) if FORM == "orthonet" else 1.0
    if FORM == "gram":
        excess = tl.where(diagonal, g - 1, g)
        d = 2 * excess
    else:
        norm = tl.sqrt_rn(tl.sum(tl.where(diagonal, g, 0), axis=1))
        scaled = (norm >= _LEAST_NORM)[:, None]
        norm = tl.maximum(norm, _LEAST_NORM, propagate_nan=tl.PropagateNan.ALL)
        norms = norm[:, None] * norm[None, :]
        cosine = tl.div_rn(g, norms)
        excess = tl.where(diagonal, 0, cosine)
        if FORM == "cosine":  # only a row too short to be scaled has a cosine with itself that is not 1
            excess = tl.where(diagonal & ~scaled, cosine - 1, excess)
        radial = tl.where(diagonal & scaled, tl.sum(excess * cosine, axis=1)[:, None], 0)
        d = tl.div_rn(2 * (excess - radial), norms)
    store_tile(mixing, level, level, LEVELS, LEVELS, LEVELS, d * SCALE)
    return tl.sum(excess * excess) * (SCALE / 2)


@triton.jit
def _penalty(
    program: tl.tensor,
    batch: tl.tensor,
    partial_conv: tl.tensor,
    partial_spatial: tl.tensor,
    mixing_conv: tl.tensor,
    mixing_spatial: tl.tensor,
    loss: tl.tensor,
    FORM: tl.constexpr,
    LEVELS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    conv = _one_penalty(partial_conv, mixing_conv, FORM, LEVELS, PARTS, TILE)
    tl.store(loss, conv + _one_penalty(partial_spatial, mixing_spatial, FORM, LEVELS, PARTS, TILE))


def penalty(form: str, levels: int) -> Job:
    buffers = (
        "partial_conv_weight",
        "partial_spatial_weight",
        "mixing_conv_weight",
        "mixing_spatial_weight",
        "output0",
    )
    return Job.of(
        _penalty, Grid(1), *buffers, FORM=form, LEVELS=levels, PARTS=PARTS, TILE=triton.next_power_of_2(levels)
    )


@triton.jit
def _gradient(
    program: tl.tensor,
    batch: tl.tensor,
    grad_loss: tl.tensor,
    mixing: tl.tensor,
    weight: tl.tensor,
    grad_weight: tl.tensor,
    LEVELS: tl.constexpr,
    LENGTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_tile, i = split(program, LEVELS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for j in tl.static_range(LEVELS):
        row = tl.load(weight + j * LENGTH + column, column < LENGTH, other=0.0)
        total += tl.load(mixing + i * LEVELS + j) * row.to(tl.float32)
    tl.store(grad_weight + i * LENGTH + column, total * tl.load(grad_loss), column < LENGTH)


def gradient(name: str, levels: int, length: int) -> Job:
    columns = 1024
    buffers = ("grad_output0", f"mixing_{name}", name, f"grad_{name}")
    grid = Grid(levels * triton.cdiv(length, columns))
    return Job.of(_gradient, grid, *buffers, LEVELS=levels, LENGTH=length, COLUMNS=columns)
