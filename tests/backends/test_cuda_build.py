"""What setup.py and nvcc make of the CUDA kernels. No GPU is needed, and nothing runs."""

import itertools
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.runtime import ROOT, run_python
from ubnet_fast.backends import cuda

pytest.importorskip("pybind11")

TARGETS = ["sm_80", "sm_90"]
PRODUCTS = {"Trans", "Readout", "FoldedGrad", "TransWeightGrad"}
OTHERS = {"Pool", "Classify", "Gram", "Penalty", "RowsGrad", "EmbeddingGrad", "ActivationGrad", "SumTransPartials"}


@pytest.fixture(scope="module")
def setup():
    return runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("", ["sm_80", "sm_90", "compute_90"]),
        ("7.5;8.6 9.0a", ["sm_86", "sm_90a"]),
        ("12.0+PTX", ["sm_120", "compute_120"]),
    ],
)
def test_the_targets_follow_pytorchs_list(setup, monkeypatch, listed, codes):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert [option.split("code=")[-1] for option in setup["cuda_targets"]()] == codes


@pytest.mark.parametrize(("listed", "reason"), [("Hopper", "holds 'Hopper'"), ("7.0 7.5", "no GPU of")])
def test_a_list_without_a_target_is_a_reason_to_go_without(setup, monkeypatch, listed, reason):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(OSError, match=reason):
        setup["cuda_targets"]()


STATUS = """
import runpy, sys

class Built:
    def find_spec(name, *_):
        if name == "ubnet_fast._cuda":
            runpy.run_path(sys.argv[1])

sys.meta_path.insert(0, Built)
from ubnet_fast import backends
print(backends.status("cuda"))
"""


def test_without_nvcc_the_build_succeeds_and_the_backend_says_why(tmp_path):
    build = ["setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    run_python(build, UBNET_FAST_EXTENSIONS="cuda", CUDA_HOME=str(tmp_path))
    (printed,) = run_python(["-c", STATUS, tmp_path / "ubnet_fast/_cuda.py"])
    assert "available=False" in printed and "nvcc was not found" in printed


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    """cuobjdump, on the module for the default targets."""
    tools = pytest.importorskip("triton").knobs.nvidia
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")

    def run(*options):
        path = {"PATH": str(Path(tools.nvdisasm.path).parent)}
        return subprocess.check_output([tools.cuobjdump.path, *options, binary], text=True, env=path)

    # The installed one serves if it is current, which saves a minute.
    binary = Path(cuda._extension.__file__) if cuda._extension else None
    newest = max(path.stat().st_mtime for path in (ROOT / "csrc/cuda").iterdir())
    if not binary or binary.stat().st_mtime < newest or not all(f"{name}." in run("-lelf") for name in TARGETS):
        folder = tmp_path_factory.mktemp("cuda")
        build = ["setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder]
        (printed,) = run_python(build, UBNET_FAST_EXTENSIONS="cuda", TORCH_CUDA_ARCH_LIST="")
        assert "warning" not in printed
        (binary,) = folder.glob("ubnet_fast/_cuda*.so")
    run.binary = binary
    return run


def by_kernel(listing):
    """A listing's parts, each under the name of its kernel's first job."""
    names_and_parts = re.split(
        r"Function :? ?_ZN5ubnet3gpu8run_jobs\S*?(?:9EachLevel\S*?)?\d+([A-Z][a-z]\w*?)E\S*", listing
    )
    kernels = dict(zip(names_and_parts[1::2], names_and_parts[2::2], strict=True))
    assert kernels.keys() == PRODUCTS | OTHERS
    return kernels


def test_it_imports_without_a_driver(dump):
    assert "libcuda" not in subprocess.check_output(["ldd", dump.binary], text=True)


def test_newer_gpus_get_ptx(dump):
    assert "sm_90.ptx" in dump("-lptx")


@pytest.mark.parametrize("target", TARGETS)
def test_no_spills(dump, target):
    for name, usage in by_kernel(dump("-res-usage", "-arch", target)).items():
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", name


@pytest.mark.parametrize("target", TARGETS)
def test_the_instructions(dump, target):
    kernels = {
        name: re.findall(r"^\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)", code, re.MULTILINE)
        for name, code in by_kernel(dump("-sass", "-arch", target)).items()
    }
    for name, instructions in kernels.items():
        tensor_cores = {instruction for instruction in instructions if instruction.startswith("HMMA")}
        assert tensor_cores == ({"HMMA.16816.F32", "HMMA.16816.F32.BF16"} if name in PRODUCTS else set()), name
        assert not [instruction for instruction in instructions if re.match(r"ATOM|RED\b|REDG", instruction)], name
    for name in PRODUCTS - {"Trans"}:
        assert any(re.match(r"LDGSTS.*\.128", instruction) for instruction in kernels[name]), name
    # In each of three dtypes and two layouts, eight 128-bit loads of a map start before the first is added.
    for name in ("Pool", "Trans"):
        order = [instruction for instruction in kernels[name] if re.match(r"LDG.*\.128\.CONSTANT|FADD", instruction)]
        runs = [len(list(run)) for load, run in itertools.groupby(order, lambda each: each.startswith("LDG")) if load]
        assert runs == [8] * 6, name
