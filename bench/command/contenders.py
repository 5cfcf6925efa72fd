"""Each command is a process of its own, timed from outside."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench import records
from bench.records import Row


class Job(NamedTuple):
    title: str
    commands: tuple[str, ...] = ()  # of ubnet-fast
    data: str = "data"
    after: str | None = None  # the job whose cache it finds; any other starts with none


_TRAIN = "train --method auto"  # the default, which another checkout may need to be told
JOBS = {
    "pass": Job("a bare pass of the prepared backbone"),
    "direct": Job("the same without Winograd's algorithm"),
    "script": Job("the engineer's script"),
    "train": Job("`train`", (_TRAIN,)),
    "kept": Job("`train` on a kept cache", (_TRAIN,), after="train"),
    "kept-ubnet": Job("`train --method ubnet` on a kept cache", ("train --method ubnet",), after="train"),
    "both": Job("`audit`, then `train`", ("audit", _TRAIN)),
    "added": Job("both again, with ten images added", ("audit", _TRAIN), "added", after="both"),
    "tenth": Job("`train` on a tenth of the images", (_TRAIN,), "tenth"),
}


@dataclass(frozen=True)
class Case:
    backbone: str
    pretrained: bool
    image_size: int
    images: int
    precision: str


def measure(name: str, case: Case, scratch: Path, released: Path | None = None) -> Row:
    """The "seconds" of the whole and of each phase; the "peak_bytes"; and the counts that `phases` takes.

    A job of ubnet-fast runs in the checkout `released` if that is given, and then has no phases.
    """
    job, found = JOBS[name], scratch / "found.json"
    cache = scratch / f"cache-{job.after or name}{'-released' if released else ''}"
    if not job.after:
        shutil.rmtree(cache, ignore_errors=True)
    data, row = scratch / job.data, {"seconds": collections.Counter[str](), "counts": collections.Counter[str]()}
    options = ["--base-epochs", 0, "--image-size", case.image_size, "--precision", case.precision, "--cache-dir", cache]
    options += ["--backbone", case.backbone, "--pretrained" if case.pretrained else "--no-pretrained"]
    program = ["-m", "ubnet_fast"] if released else ["-m", "bench.command.phases", found]
    commands: list[Sequence[object]] = [
        [*program, *x.split(), data, "--out", scratch / "out", *options] for x in job.commands
    ]
    if name == "script":
        commands = [[Path(__file__).with_name("script.py"), data, case.backbone, case.image_size, case.pretrained]]
    elif name in ("pass", "direct"):
        bare = found, case.backbone, case.image_size, case.images, case.precision, name
        commands = [["-m", "bench.command.bare", *bare]]
    peak = 0
    for words in commands:
        shutil.rmtree(scratch / "out", ignore_errors=True)
        found.write_text('{"seconds": {}, "counts": {}}')
        seconds, memory = _run(words, released or records.ROOT)
        inside, peak = json.loads(found.read_text()), max(peak, memory)
        row["seconds"].update({"whole": seconds} | inside["seconds"])
        row["counts"].update(inside["counts"])
    return {"peak_bytes": peak, **row}


def _run(words: Sequence[object], root: Path) -> tuple[float, int]:
    """Seconds, and the peak of the resident memory that no file backs, which only Linux reports."""
    command, environment = [sys.executable, *map(str, words)], os.environ | {"PYTHONPATH": str(root)}
    started, done, peak = time.perf_counter(), threading.Event(), 0
    process = subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            with contextlib.suppress(OSError):
                found = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, 1024 * int(found[1]) if found else 0)

    threading.Thread(target=watch, daemon=True).start()
    _, errors = process.communicate()
    done.set()
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{errors.decode(errors='replace')}")
    return time.perf_counter() - started, peak
