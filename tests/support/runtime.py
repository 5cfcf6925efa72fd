"""Running things outside this process's PyTorch: in onnxruntime, or in a new interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


def run_onnx(model, inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(model, providers=["CPUExecutionProvider"])
    feed = {spec.name: x.cpu().numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output).to(inputs[0].device) for output in session.run(None, feed)]


def run_python(*commands, **environment):
    """Start an interpreter for each list of arguments, all at once, and return what each printed."""
    options = {"cwd": ROOT, "env": {**os.environ, **environment}, "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    processes = [subprocess.Popen([sys.executable, *map(str, command)], **options, **pipes) for command in commands]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(printed)
    return printed
