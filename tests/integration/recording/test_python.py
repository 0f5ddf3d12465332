"""The Python functions: `fingerprint`, and the edges of `record`."""

import gc
import linecache
import sys
from pathlib import Path

import pytest
import torch
from workloads import mlp, train

import firstdiff
from firstdiff import fingerprint
from support import jobs
from support.trace_reader import read_process


def test_importing_the_package_does_not_import_torch():
    done = jobs.run(sys.executable, "-c", "import sys, firstdiff; firstdiff.step(); print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


def test_fingerprints_are_equal_when_values_shapes_and_dtypes_are():
    tensor = torch.randn(30, 50)
    assert fingerprint(tensor.t().contiguous().t()) == fingerprint(tensor) != fingerprint(tensor.flip(0))
    assert fingerprint(torch.zeros(6)) not in {fingerprint(torch.zeros(2, 3)), fingerprint(torch.zeros(6).int())}
    complex_ = torch.randn(9, dtype=torch.complex64)
    assert fingerprint(complex_.conj()) == fingerprint(complex_.conj_physical())


def test_a_fingerprints_fields():
    found = fingerprint(torch.tensor([3, -4, torch.nan, torch.inf], dtype=torch.bfloat16, requires_grad=True))
    assert (found.dtype, found.shape, found.norm, found.max_abs) == ("bfloat16", (4,), 5, 4)
    assert (found.has_nan, found.has_inf, found.exact_bytes[:2]) == (True, True, b"\x40\x40")
    assert fingerprint(torch.ones(5)).exact_bytes is None
    assert fingerprint(torch.ones(0, 3)).digest == 0


def test_shards_add_up():
    whole = torch.randn(10, 7)
    parts = [fingerprint(whole[:, at : at + 4], global_shape=(10, 7), global_offset=(0, at)) for at in (0, 4)]
    assert sum(part.digest for part in parts) % 2**64 == fingerprint(whole).digest


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("attempt", "remedy"),
    [
        (lambda: fingerprint([1.0]), "as_tensor"),
        (lambda: fingerprint(torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)), "values"),
        (lambda: fingerprint(torch.ones(2, device="meta")), "meta"),
        (lambda: fingerprint(freed()), "freed"),
        (lambda: fingerprint(torch._to_functional_tensor(freed())), "wraps others"),
        (lambda: fingerprint(torch.ones(2), global_shape=(4,)), "both"),
        (lambda: fingerprint(torch.ones(2), global_shape=(4,), global_offset=(3,)), "shard"),
    ],
)
def test_what_cannot_be_fingerprinted_is_refused(attempt, remedy):
    with pytest.raises(firstdiff.Error, match=remedy):
        attempt()


def test_record_overwrites_nothing(recorded):
    run = recorded(train)
    with pytest.raises(firstdiff.Error, match="already holds a run"), firstdiff.record(run):
        pass
    assert read_process(run).fate == "finished"


@pytest.mark.parametrize("steps", ["3", "2:2", "a:b", "-1:4"])
def test_record_refuses_a_bad_range(tmp_path, steps):
    with pytest.raises(firstdiff.Error, match="not a range"), firstdiff.record(tmp_path / "run", steps=steps):
        pass
    assert not (tmp_path / "run").exists()


def test_recordings_do_not_nest(recorded):
    with pytest.raises(firstdiff.Error, match="already being recorded"):
        recorded(recorded, train)


def test_an_exception_ends_the_recording_and_goes_on_up(tmp_path):
    with pytest.raises(KeyError), firstdiff.record(tmp_path):
        train()
        raise KeyError
    torch.eye(2)
    process = read_process(tmp_path)
    assert (process.fate, process.find("aten::eye")) == ("raised", [])


def test_a_job_may_change_its_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with firstdiff.record("run"):
        monkeypatch.chdir("/")
        train()
    assert read_process(tmp_path / "run").fate == "finished"


def test_memory_stays_flat(recorded):
    resident = []

    def job():
        model, loss = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            for _ in range(1000):
                loss().backward()
                optimizer.step()
            gc.collect()
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)

    recorded(job)
    # Room for the table of autograd nodes, which stops growing at 10 MB.
    assert resident[1] - resident[0] < 3 << 20


def test_a_notebooks_cell_is_kept_as_source(recorded, monkeypatch):
    name, cell = "<ipython-input-1-abc>", "import torch\ntorch.eye(2)\n"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
    run = recorded(exec, compile(cell, name, "exec"), {})
    process = read_process(run)
    assert process.one("aten::eye").stack[0] == (name, "<module>", 2)
    assert (run / "sources" / process.facts[f"source.{name}"]).read_text() == cell
