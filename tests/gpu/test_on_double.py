"""Runs test_on_gpu.py with a CUDA build of PyTorch and no GPU, on the test doubles of the driver and the runtime."""

import sys

import pytest
import toolkit
import torch
from toolkit import C_COMPILER

from support import ROOT, jobs

HERE = ROOT / "tests" / "gpu"


@pytest.mark.skipif(
    torch.cuda.is_available() or not (torch.version.cuda or "").startswith("13.") or not toolkit.find("include/crt"),
    reason="needs a CUDA 13 build of PyTorch, that toolkit's headers, and no GPU",
)
def test_pytorch_on_the_doubles(tmp_path):
    library = tmp_path / "libcuda.so.1"
    sources = [HERE / "runtime_double.c", HERE / "double" / "driver.c", HERE / "double" / "kernel.c"]
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *toolkit.include_flags()]
    built = jobs.run(*C_COMPILER, *flags, *sources, "-lm", "-o", library)
    assert built.returncode == 0, built.stderr
    done = jobs.run(sys.executable, "-m", "pytest", HERE / "test_on_gpu.py", env={"LD_PRELOAD": str(library)})
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
