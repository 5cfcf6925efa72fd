"""`python -m bench.command.phases FILE WORDS...`: the command, with its phases' seconds and some counts in FILE."""

from __future__ import annotations

import collections
import functools
import inspect
import json
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ubnet_fast import cli, training

# Start-up is all that is none of these: Python, the first imports, and the exit. The times are the host's, so the
# work of a GPU counts for the phase that waits for it.
PHASES = {
    "checking": ["workbench:Workbench.__init__"],
    "building": [
        "backbones.origin:_listed",  # which imports timm
        "workbench:Workbench.base",
        "features.cache:Cache.__init__",
        "backbones.onednn.prepared:_prepared",
    ],
    "decoding": ["features.loader:Images.read"],
    "backbone": ["backbones.onednn.prepared:Frozen.__call__"],
    "writing": ["features.cache:Cache.open", "engine.checkpoints:Checkpoints.write", "runs.folder:Folder.finish"],
    "auditing": ["auditor:audit"],
    "fitting": ["trainer:train"],
    "report": [f"trainer:{name}" for name in ("all_logits", "measure", "render_html", "print_results")],
}


class Clock:
    """A phase inside another counts for the inner one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._open: list[str] = []

    def timed(self, phase: str, work: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(work)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._open.append(phase)
            started = time.perf_counter()
            try:
                return work(*args, **kwargs)
            finally:
                took = time.perf_counter() - started
                self.seconds[self._open.pop()] += took
                if self._open:
                    self.seconds[self._open[-1]] -= took

        def each_timed(*args: Any, **kwargs: Any) -> Iterator[Any]:
            items = work(*args, **kwargs)
            while (item := self.timed(phase, next)(items, None)) is not None:
                yield item

        return each_timed if inspect.isgeneratorfunction(work) else timed


def _wrap(name: str, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    path, attribute = f"ubnet_fast.training.{name}".replace(":", ".").rsplit(".", 1)
    owner = pkgutil.resolve_name(path)
    setattr(owner, attribute, wrapper(getattr(owner, attribute)))


def main() -> int:
    out, clock, counts = Path(sys.argv.pop(1)), Clock(), collections.defaultdict[str, float](int, computed=0)
    command = sys.argv[1]
    module, other = ("auditor", "trainer") if command == "audit" else ("trainer", "auditor")

    def counting(count: Callable[..., dict[str, float]], work: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            for name, number in count(*args).items():
                counts[name] += number
            return work(*args)

        return counted

    def run(*args: Any, **kwargs: Any) -> Any:
        """The trainer is imported where the command would import it."""
        for phase, names in PHASES.items():
            for name in (name for name in names if not name.startswith(other)):
                _wrap(name, functools.partial(clock.timed, phase))
        _wrap(PHASES["backbone"][0], functools.partial(counting, lambda _, images: {"computed": len(images)}))
        _wrap("features.supply:Supply._tell_wait", functools.partial(counting, lambda _, idle, __: {"waited": idle}))
        return pkgutil.resolve_name(f"ubnet_fast.training.{module}:{command}")(*args, **kwargs)

    setattr(training, command, run)
    status = cli.main()
    out.write_text(json.dumps({"seconds": clock.seconds, "counts": counts}))
    return status


if __name__ == "__main__":
    sys.exit(main())
