"""Runs passes twice through Triton's real launcher, on a driver that only records, and prints the launches as JSON.

    python -m tests.support.recording_driver FOLDER CASE

The first run of a pass goes through Triton's dispatch and the second does not, which the interpreter cannot show.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

from tests.support.triton_compiler import calls
from ubnet_fast.kernels import launch, passes

STREAM = 7
OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def install(folder):
    from triton.backends.nvidia import driver

    library, include = folder / "libcuda.so.1", Path(driver.__file__).with_name("include")
    options = ["-shared", "-fPIC", f"-I{include}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["g++", *options, Path(__file__).with_suffix(".cpp"), "-o", library], check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    loaded = ctypes.CDLL(library)
    sys.setdlopenflags(os.RTLD_LAZY)
    active = driver.CudaDriver()
    active.get_current_device, active.get_device_capability = lambda: 0, lambda _: (9, 0)
    active.get_current_stream = torch._C._cuda_getCurrentRawStream = lambda _: STREAM
    triton.runtime.driver.set_active(active)
    return ctypes.c_void_p.in_dll(loaded, "on_launch")


def record(on_launch, run, specs):
    tensors = [spec.empty("cpu") for spec in specs]
    saved, scratch = (torch.empty(arena.nbytes, dtype=torch.uint8) for arena in (run.saved, run.scratch))
    saved.new_empty = lambda _: scratch
    counts = {f"ubnet_{each.name}": 1 + sum(len(job.buffers) for job in each.jobs) for each in run.launches}
    launches = []

    @OnLaunch
    def note(name, blocks, stream, parameters):
        values = [ctypes.c_uint64.from_address(at).value for at in parameters[: counts[name.decode()]]]
        launches.append({"name": name.decode(), "blocks": blocks, "stream": stream, "parameters": values})

    on_launch.value = ctypes.cast(note, ctypes.c_void_p).value
    run(tensors, saved)
    with mock.patch.object(launch._kernel, "run", side_effect=AssertionError("through Triton's dispatch again")):
        run(tensors, saved)
    return launches


if __name__ == "__main__":
    on_launch = install(Path(sys.argv[1]))
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        recorded = [
            record(on_launch, passes.forward(call, False), [*call.maps, *call.weights, *call.outputs()])
            for call, _ in calls(sys.argv[2])
        ]
    print(json.dumps(recorded))
