"""label.html: one file in which a person gives the images of to_label.csv their bias, a key press each."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ubnet_fast.data.bias_labels import CANNOT_TELL
from ubnet_fast.data.files import safe_cell
from ubnet_fast.data.problems import printable
from ubnet_fast.training.report.page import picture, render

_SIDE = 640
_ENCODERS = 4  # threads; each holds a decoded image


def render_labelling(
    columns: Mapping[str, Sequence[Any]], paths: Sequence[str], out: Path, values: Sequence[str] = ()
) -> str:
    """The page asks for the empty cells of the column "bias", in their order, and gives the whole table back.

    Args:
        columns: those of to_label.csv, among them "path", "label" and "bias".
        paths: each row's image, as `open_image` takes it.
        out: the audit's folder. With the rows, it names the place where the browser keeps the progress.
        values: the bias values that the data has already, which the page offers.
    """
    header = list(columns)
    rows = [[safe_cell(x) if isinstance(x, str) else x for x in row] for row in zip(*columns.values(), strict=True)]

    def shown(row: int) -> dict[str, Any]:
        name, label = printable(columns["path"][row]), printable(columns["label"][row])
        return {"row": row, "name": name, "label": label, "picture": picture(paths[row], _SIDE, 90) or ""}

    with ThreadPoolExecutor(_ENCODERS) as pool:
        images = list(pool.map(shown, [row for row, bias in enumerate(columns["bias"]) if not bias]))
    identity = hashlib.sha256(json.dumps([str(out.resolve()), rows]).encode()).hexdigest()
    task = {"id": identity, "header": header, "rows": rows, "images": images, "values": list(values)}
    return render("label.html", title=out.resolve().name, task=task | {"cannotTell": CANNOT_TELL})
