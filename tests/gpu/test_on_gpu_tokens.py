"""Tokens and their rows, which are copied from the GPU on request."""

import pytest
import torch
from devices import computes, needs_gpu
from torch import nn
from torch.nn import functional

import firstdiff
from support import ROOT
from support.trace_reader import read_process

pytestmark = needs_gpu
WORDS = 50


class Values(nn.Module):
    """Its output is made on the host, since on the doubles only copies work."""

    def __init__(self, width, dtype):
        super().__init__()
        self.table = torch.randn(WORDS, width, generator=torch.Generator().manual_seed(width)).to(dtype)

    def forward(self, ids):
        return self.table[ids.cpu().T].to(ids.device).transpose(0, 1)


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.words = torch.zeros(WORDS, 8).to(device)
        self.hidden, self.head = Values(24, torch.bfloat16), Values(WORDS, torch.float32)

    def forward(self, ids, mask, positions):
        functional.embedding(ids, self.words)
        self.hidden(ids)
        return self.head(ids)


def rows_on(device, folder):
    ids = torch.randint(WORDS, (3, 100), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(100) >= torch.arange(3)[:, None]).long()
    inputs = [each.to(device) for each in (ids, mask, (mask.cumsum(1) - 1).clamp(min=0))]
    with firstdiff.record(folder / device):
        Model(device)(*inputs)
    process = read_process(folder / device)
    marks = (process.find(kind="mark", module=module) for module in ("hidden", "head"))
    return [process.one("aten::embedding").rows, *(next((op.rows for op in ops if op.rows), None) for ops in marks)]


def test_they_are_the_same_as_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRSTDIFF_TOKENS", "gpu")
    expected = rows_on("cpu", tmp_path)
    assert [len(rows.items) for rows in expected[::2]] == [300, 300] and 0 < len(expected[1].items) < 100
    assert rows_on("cuda", tmp_path) == expected


def test_by_default_the_host_does_not_wait_for_them(tmp_path):
    assert not any(rows_on("cuda", tmp_path))
    assert "--gpu-tokens" in str(firstdiff.rollouts(tmp_path / "cuda"))


@computes
@pytest.mark.parametrize(("temperature", "verdict"), [(0.7, "identical"), (1.0, "diverged")])
def test_a_sampler_is_compared_with_its_trainer(tmp_path, monkeypatch, temperature, verdict):
    monkeypatch.syspath_prepend(ROOT / "tests" / "integration" / "rollouts")
    monkeypatch.setenv("FIRSTDIFF_TOKENS", "gpu")
    from policy import Job

    class Sampling(Job):
        def decode(self, ids, mask, cache):
            return super().decode(ids, mask, cache) * (self.temperature / temperature)

    with firstdiff.record(tmp_path / "run"), torch.device("cuda"):
        Sampling(torch.bfloat16, steps=2)()
    assert firstdiff.rollouts(tmp_path / "run").verdict == verdict
