"""Fixtures for the hazards."""

import pytest
import torch

from tests.support import targets
from ubnet_fast.backends.autograd import Plan


@pytest.fixture(params=[name for name in targets.FUSED if name == "cpu" or torch.cuda.is_available()])
def native(request):
    """Each fused backend that needs no simulator: for variants of a hazard that differ only in the shared glue."""
    with targets.activate(request.param) as target:
        yield target


@pytest.fixture
def fresh_compiler():
    """No graph from an earlier test, nor from the disk, where one may date from other sources."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    torch.compiler.reset()
    with autograd_config.patch(enable_autograd_cache=False), inductor_config.patch(fx_graph_cache=False):
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """Every pass that a fused backend has run, as "head forward" and the like."""
    calls = []

    def record(direction):
        run = getattr(Plan, direction)

        def recorded(plan, *arguments):
            calls.append(f"{plan.call.step} {direction}")
            return run(plan, *arguments)

        monkeypatch.setattr(Plan, direction, recorded)

    record("forward")
    record("backward")
    return calls
