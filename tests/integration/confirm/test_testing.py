"""The assertions that users put in their own tests."""

import functools
import os
import random
import sys
import tempfile

import numpy
import pytest
import torch
from torch import nn

import firstdiff
from firstdiff.testing import assert_trains_identically, store_trace
from support import jobs


def train(rate=0.1, steps=3, logs=False):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        loss = model(torch.rand(3, 4) * random.random() + numpy.random.rand()).square().mean()
        if logs:
            loss.detach().exp().item()
        loss.backward()
        optimizer.step()


def variant(**options):
    return functools.partial(train, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.delenv("FIRSTDIFF_UPDATE", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("firstdiff-*"))


def test_equal_training_passes_and_leaves_nothing_behind(temporary):
    states = torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1].tolist()
    assert assert_trains_identically(train, variant(logs=True)).compared.steps == 3
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), numpy.random.get_state()[1].tolist())
    assert not temporary()


def test_a_difference_fails_with_the_report_and_keeps_the_runs(temporary):
    with pytest.raises(AssertionError, match=r"(?s)do not train identically.*cause\[argument\].*optimizer\.step\(\)"):
        assert_trains_identically(train, variant(rate=0.2))
    (kept,) = temporary()
    assert firstdiff.diff(kept / "a", kept / "b").verdict == "diverged"


def test_the_options_of_diff_and_the_seed_are_honoured():
    assert_trains_identically(train, variant(rate=0.100001), tolerance=1e-3)
    with pytest.raises(AssertionError, match=r"cause\[random\]"):
        assert_trains_identically(train, train, seed=None)


@pytest.mark.parametrize(
    ("other", "says"),
    [(lambda: None, "could not be compared"), (variant(steps=2), "different numbers of steps")],
)
def test_too_little_evidence_never_passes(other, says):
    with pytest.raises(AssertionError, match=says):
        assert_trains_identically(train, other)


def test_the_functions_own_error_comes_through(temporary):
    with pytest.raises(ZeroDivisionError):
        assert_trains_identically(train, lambda: 1 / 0)
    with pytest.raises(firstdiff.Error, match="not what it returns"):
        assert_trains_identically(train, None)
    assert not temporary()


def test_a_trace_is_stored_and_refreshed_only_when_asked(tmp_path, monkeypatch):
    trace = tmp_path / "traces" / "linear"
    with pytest.raises(AssertionError, match="FIRSTDIFF_UPDATE=1"):
        assert_trains_identically(train, trace)
    store_trace(train, trace)
    stored = contents(trace)
    assert_trains_identically(train, trace)
    with pytest.raises(AssertionError, match=r"(?s)cause\[argument\].*FIRSTDIFF_UPDATE=1"):
        assert_trains_identically(trace, variant(rate=0.2))
    assert contents(trace) == stored
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="stored a new trace"):
        patch.setenv("FIRSTDIFF_UPDATE", "1")
        assert_trains_identically(trace, variant(rate=0.2))
    assert_trains_identically(trace, variant(rate=0.2))
    assert os.listdir(trace.parent) == ["linear"]


def test_storing_loses_nothing(tmp_path):
    trace = tmp_path / "trace"
    store_trace(train, trace)
    stored = contents(trace)
    for bad in (lambda: train(rate=random.SystemRandom().random()), lambda: None):
        with pytest.raises(AssertionError, match="no trace was stored"):
            store_trace(bad, trace)
    (trace / "notes.txt").write_text("mine")
    with pytest.raises(firstdiff.Error, match="left alone"):
        store_trace(train, trace)
    assert contents(trace) == {**stored, "notes.txt": b"mine"}


def test_all_ranks_get_one_verdict(tmp_path):
    script = f"""
import os, torch, torch.distributed as dist
from firstdiff.testing import assert_trains_identically, store_trace
import firstdiff
child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
def train(scale=1):
    (torch.rand(3, requires_grad=True) * scale).sum().backward()
    firstdiff.step()
store_trace(train, "{tmp_path}/trace")
assert assert_trains_identically(train, "{tmp_path}/trace").compared.ranks == 2
try:
    assert_trains_identically(train, lambda: train(1 + rank))
except AssertionError as error:
    print(rank, "rank 1" in str(error), flush=True)
dist.barrier()
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""
    done = jobs.run(sys.executable, "-c", script, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["0 True", "1 True"]


def test_importing_it_needs_neither_torch_nor_pytest():
    script = "import sys, firstdiff.testing; sys.exit(bool({'torch', 'pytest'} & set(sys.modules)))"
    assert jobs.run(sys.executable, "-c", script).returncode == 0
