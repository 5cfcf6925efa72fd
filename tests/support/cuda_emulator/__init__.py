"""The CUDA backend on CPU tensors: csrc/cuda as it is, compiled by g++ against an emulated hardware.cuh."""

import contextlib
import ctypes
import fcntl
import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from tests.support.sanitizers import SANITIZE
from ubnet_fast.backends import cuda
from ubnet_fast.backends.protocol import Status

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[2] / "csrc/cuda"
BUILD = HERE.parents[2] / "build" / f"cuda-emulator-{sysconfig.get_config_var('SOABI')}"

# A process with this set, and with ASan's runtime preloaded, takes the sanitized build.
SANITIZED = "UBNET_FAST_TEST_SANITIZED_CUDA"

# ASan cannot follow the fibers from stack to stack. The kernels' arrays there have fixed sizes, which UBSan checks.
SANITIZERS = f"{SANITIZE} --param asan-stack=0 -g1"

NINJA = """
rule compile
  command = g++ -std=c++17 -fPIC -fvisibility=hidden -Wall -Wno-unknown-pragmas -Wno-maybe-uninitialized $flags $
    {includes} -MD -MF $out.d -c {here}/$source -o $out
  depfile = $out.d
rule link
  command = g++ -shared $flags $in -o $out.new && mv $out.new $out
build bindings.o: compile
  source = ../../../csrc/cuda/bindings.cpp
build hardware.o: compile
  source = hardware.cpp
  flags = -O2
build plain.o: compile
  source = kernels.cpp
  flags = -O1
build sanitized.o: compile
  source = kernels.cpp
  flags = -Og {sanitizers}
build plain.so: link bindings.o hardware.o plain.o
build sanitized.so: link bindings.o hardware.o sanitized.o
  flags = {sanitizers}
"""


def build(kind):
    """The path of the "plain" or the "sanitized" module."""
    ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    if sys.platform != "linux" or not ninja or not shutil.which("g++"):
        pytest.skip("emulating CUDA needs Linux, g++ and ninja")
    folders = (SOURCE, pytest.importorskip("pybind11").get_include(), sysconfig.get_path("include"))
    includes = shlex.join(f"-I{folder}" for folder in folders)
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        script = NINJA.format(includes=includes, here=shlex.quote(str(HERE)), sanitizers=SANITIZERS)
        (BUILD / "build.ninja").write_text(script)
        subprocess.run([ninja, "--quiet", f"{kind}.so"], cwd=BUILD, check=True)
    return BUILD / f"{kind}.so"


@functools.cache
def extension():
    spec = importlib.util.spec_from_file_location("_cuda", build("sanitized" if os.getenv(SANITIZED) else "plain"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _library():
    return ctypes.CDLL(extension().__file__)


def launches():
    """How many kernels have run so far."""
    return ctypes.c_int.in_dll(_library(), "launches").value


@contextlib.contextmanager
def reversed_order():
    """Run the blocks, the warps and the lanes from the last to the first."""
    flag = ctypes.c_bool.in_dll(_library(), "reversed")
    flag.value = True
    try:
        yield
    finally:
        flag.value = False


def installed():
    """A context in which backend "cuda" takes CPU tensors."""
    return mock.patch.multiple(
        cuda,
        _extension=extension(),
        _DEVICE_TYPE="cpu",
        _current_stream=lambda device: 0,
        status=lambda: Status(True, "emulated"),
    )
