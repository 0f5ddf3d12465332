"""Runs test_on_gpu*.py with a CUDA build of PyTorch and no GPU, on the doubles of the driver, the runtime and NCCL."""

import sys

import pytest
import toolkit

from support import ROOT, jobs

HERE = ROOT / "tests" / "gpu"

pytestmark = pytest.mark.skipif(
    not toolkit.can_use_doubles(),
    reason="needs a CUDA 13 build of PyTorch, that toolkit's and NCCL's headers, and no GPU",
)


@pytest.fixture(scope="module")
def doubles(tmp_path_factory):
    return toolkit.build_doubles(tmp_path_factory.mktemp("doubles"))


@pytest.mark.parametrize("tests", sorted(path.name for path in HERE.glob("test_on_gpu*.py")))
def test_pytorch_on_the_doubles(doubles, tests):
    done = jobs.run(sys.executable, "-m", "pytest", HERE / tests, env=doubles)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
