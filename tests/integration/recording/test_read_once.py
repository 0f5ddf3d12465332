"""What is not read again, and that no write is missed for it."""

import ctypes
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import firstdiff
from support import jobs
from support.trace_reader import read_process

SCRIPT = Path(__file__).with_name("scripts") / "unseen_writes.py"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    done = jobs.run(*jobs.python(SCRIPT, folder), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    # Some builds of gloo print a greeting first.
    digests, updated = json.loads(done.stdout.splitlines()[-1])
    return SimpleNamespace(folder=folder, digests=digests, updated=updated)


def test_each_way_to_write_a_fresh_tensor_shows_at_its_next_read(runs):
    reads = [op.reads[0] for op in read_process(runs.folder / "ways").find("aten::neg")]
    by_way = dict(zip(runs.digests, reads, strict=True))
    assert {way: read.digest for way, read in by_way.items()} == runs.digests
    # `.data` is written by an op.
    assert [way for way, read in by_way.items() if read.is_reused] == ["none", "data", "none again"]
    assert [way for way, read in by_way.items() if read.digest == runs.digests["none"]] == ["none", "none again"]


def test_only_pytorchs_own_optimizers_spare_the_reading_of_their_state(runs):
    steps = [op for op in read_process(runs.folder / "updates").ops if op.role == "parameter"]
    marks = dict(zip(runs.updated, (op.reads[0] for op in steps[: len(runs.updated)]), strict=True))
    assert {way: mark.digest for way, mark in marks.items()} == runs.updated
    assert [way for way, mark in marks.items() if mark.is_reused] == ["none", "closure"]


def test_reuse_changes_no_digest(runs):
    once, again = (read_process(runs.folder / name).ops for name in ("healthy", "healthy-reread"))
    assert [each.content for op in once for each in op.accesses] == [
        each.content for op in again for each in op.accesses
    ]
    assert not any(each.is_reused for op in again for each in op.accesses)
    reusing = {op.role for op in once if any(each.is_reused for each in op.accesses)}
    assert reusing == {None, "module output", "parameter", "optimizer state"}


@pytest.mark.parametrize("place", ["weight", "saved", "gradient"])
def test_a_bit_that_flips_in_what_lives_long_is_an_unseen_write(runs, place):
    (finding,) = firstdiff.diff(runs.folder / "healthy", runs.folder / place).findings
    assert (finding.cause, finding.step) == ("unseen_write", 1)


def test_a_finding_says_which_input_was_not_read(runs):
    report = firstdiff.diff(runs.folder / "healthy", runs.folder / "activation")
    text = " ".join(str(report).split())
    assert report.verdict == "diverged" and "same inputs" not in text
    assert "`self` had only just been fingerprinted" in text and "FIRSTDIFF_REREAD=1" in text
    (finding,) = firstdiff.diff(runs.folder / "healthy-reread", runs.folder / "activation-reread").findings
    assert finding.cause == "unseen_write"


LOOKUPS = {
    "aten::embedding": lambda table, rows: torch.nn.functional.embedding(rows, table),
    "aten::index": lambda table, rows: table[rows],
    "aten::index_select": lambda table, rows: table.index_select(0, rows),
}


def look_up(lookup, rows=(3, 70_000), flipped=None, value=1.0):
    table = torch.full((1 << 17, 128), value)
    if flipped is not None:
        ctypes.c_uint32.from_address(table[flipped].data_ptr()).value ^= 1 << 22
    firstdiff.watch("rows", lookup(table, torch.tensor(rows)))


@pytest.mark.parametrize("name", LOOKUPS)
def test_only_the_rows_of_a_huge_table_are_read(recorded, name):
    good = recorded(look_up, LOOKUPS[name])
    (op,) = read_process(good).find(name)
    assert op.reads[0].table_rows and op.reads[0].digest is None

    def causes(**changes):
        return [finding.cause for finding in firstdiff.diff(good, recorded(look_up, LOOKUPS[name], **changes)).findings]

    assert causes(flipped=70_000) == ["unseen_write"]
    assert causes(flipped=4) == []
    assert causes(value=2.0) == ["argument"]
    assert causes(rows=(4, 70_000), flipped=4) == ["input"]


def test_a_table_is_read_whole_for_other_indexing(recorded):
    def job():
        table = torch.ones(1 << 17, 128)
        table.index_select(1, torch.tensor([1]))
        table[torch.tensor([1]), torch.tensor([2])]
        table[torch.zeros(1 << 15, dtype=torch.int64)]
        with pytest.raises(IndexError):
            table[torch.tensor([1 << 17])]

    ops = [op for op in read_process(recorded(job)).ops if op.name.startswith("aten::index")]
    assert [op.reads[0].evidence for op in ops] == ["digest"] * 4
