"""bench/gpu.py at a tiny size, so that it does not first run, and fail, in the few minutes on a real GPU."""

import pytest
import torch
from devices import IS_DOUBLE

from support import ROOT


@pytest.mark.skipif(not IS_DOUBLE, reason="on a GPU the benchmark itself runs")
def test_the_benchmark_prints_its_tables(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from llama import Shape

    import gpu

    monkeypatch.setattr(gpu, "SMALL", Shape(width=64, hidden=64, heads=1, layers=1, vocabulary=64, batch=1, tokens=8))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20, 1 << 20))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        gpu.main()
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith(("met", "missed"))]
    assert rows == ["float32", "bfloat16", "full", "light"]
