"""What the module of the paper's authors computed, recorded in a folder beside the checkout."""

from pathlib import Path

import pytest

RECORDING = Path(__file__).resolve().parents[3] / "shared" / "data" / "orthonet_outputs.safetensors"


def load_recording():
    if not RECORDING.exists():
        pytest.skip("needs ../shared/data/orthonet_outputs.safetensors")
    from safetensors.torch import load_file

    return {
        name: value.double() if value.is_floating_point() else value for name, value in load_file(RECORDING).items()
    }
