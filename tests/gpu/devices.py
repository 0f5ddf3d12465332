"""What the tests that need PyTorch to see a GPU share. The GPU may be the test double: see test_on_double.py."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from support import ROOT

IS_DOUBLE = torch.cuda.is_available() and torch.cuda.get_device_name() == "test double"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
computes = pytest.mark.skipif(IS_DOUBLE, reason="needs kernels that run")
WIDTH = 64


def numbers(first=0.0, count=WIDTH):
    """Made on the host, since on the doubles only copies work."""
    return (torch.arange(count) + float(first)).cuda()


def line_of(location):
    """The text of the innermost line of a finding's stack that is in a test or an example."""
    frame = next(
        frame for frame in location["stack"] if frame["file"].startswith((f"{ROOT}/tests", f"{ROOT}/examples"))
    )
    with open(frame["file"]) as source:
        return source.readlines()[frame["line"] - 1]


@contextlib.contextmanager
def one_rank(backend, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
