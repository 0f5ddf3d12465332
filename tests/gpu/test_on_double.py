"""Runs test_on_gpu*.py with a CUDA build of PyTorch and no GPU, on the doubles of the driver, the runtime and NCCL."""

import sys

import pytest
import toolkit
import torch
from toolkit import C_COMPILER

from support import ROOT, jobs

HERE = ROOT / "tests" / "gpu"

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available()
    or not (torch.version.cuda or "").startswith("13.")
    or not (toolkit.find("include/crt") and toolkit.find("include/nccl.h")),
    reason="needs a CUDA 13 build of PyTorch, that toolkit's and NCCL's headers, and no GPU",
)


@pytest.fixture(scope="module")
def doubles(tmp_path_factory):
    """The environment that puts them in place."""
    folder = tmp_path_factory.mktemp("doubles")
    library = folder / "libcuda.so.1"
    sources = [HERE / f"{name}.c" for name in ("runtime_double", "nccl_double", "double/driver", "double/kernel")]
    flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{ROOT}/tests", *toolkit.include_flags()]
    built = jobs.run(*C_COMPILER, *flags, *sources, "-lm", "-o", library)
    assert built.returncode == 0, built.stderr
    # What is tuned on a double must not reach the user's caches.
    caches = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "triton"}
    return {"LD_PRELOAD": library, "TRITON_LIBCUDA_PATH": folder, **caches}


@pytest.mark.parametrize("tests", sorted(path.name for path in HERE.glob("test_on_gpu*.py")))
def test_pytorch_on_the_doubles(doubles, tests):
    done = jobs.run(sys.executable, "-m", "pytest", HERE / tests, env=doubles)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
