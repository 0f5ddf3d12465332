"""Folders that are not what the commands need."""

import json
import shutil
import struct
import zlib

import pytest
from console import assert_trouble

from support.jobs import run_firstdiff


@pytest.fixture(params=["diff A", "diff B", "races", "show", "show --nan"])
def ask(request, empty):
    """Each way of reading a run, with --json: trouble must leave no half of a document."""
    command, _, rest = request.param.partition(" ")

    def ask_about(folder):
        words = {"A": [folder, empty], "B": [empty, folder]}.get(rest, [folder, *rest.split()])
        return run_firstdiff(command, *words, "--json")

    return ask_about


def test_a_missing_folder(ask, tmp_path):
    assert_trouble(ask(tmp_path / "typo"), "no run at", "typo", "firstdiff record")


def test_a_foreign_folder(ask, tmp_path):
    (tmp_path / "model.pt").touch()
    assert_trouble(ask(tmp_path), "not a firstdiff run", "firstdiff record")
    assert_trouble(ask(tmp_path / "model.pt"), "is a file")


def test_a_newer_format(ask, good, tmp_path):
    shutil.copytree(good, tmp_path / "run")
    for trace in (tmp_path / "run").glob("*.fdt"):
        data = trace.read_bytes()
        header = data[:8] + struct.pack("<I", 99)
        trace.write_bytes(header + struct.pack("<I", zlib.crc32(header)) + data[16:])
    assert_trouble(ask(tmp_path / "run"), "format 99", "upgrade firstdiff")


def test_an_empty_run_is_never_identical(empty, good):
    for words in [("diff", empty, empty), ("diff", good, empty), ("races", empty), ("show", empty, "--nan")]:
        done = run_firstdiff(*words, "--json")
        report = json.loads(done.stdout)
        assert (done.returncode, report["verdict"]) == (2, "inconclusive")
        assert report["lacking"]
        assert set(report["lacking"]) <= set(report["warnings"])
    assert "Nothing was recorded" in run_firstdiff("show", empty).stdout


def harmed_copy(run_folder, copy, harm):
    shutil.copytree(run_folder, copy)
    (trace,) = copy.glob("process-*.fdt")
    data = trace.read_bytes()
    trace.write_bytes(data[: len(data) // 2] + harm(data[len(data) // 2 :]))
    return copy


def test_a_cut_trace_is_inconclusive(good, tmp_path):
    cut = harmed_copy(good, tmp_path / "run", lambda _: b"")
    done = run_firstdiff("diff", good, cut, "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (2, "inconclusive")
    assert "stops short" in run_firstdiff("show", cut).stdout


def test_a_listing_that_meets_damage_is_still_valid_json(good, tmp_path):
    garbled = harmed_copy(good, tmp_path / "run", lambda rest: b"\xff" * 64 + rest[64:])
    done = run_firstdiff("show", garbled, "--ops", "--json")
    assert "damaged" in done.stderr
    steps = {op["step"] for op in json.loads(done.stdout)["ops"]}
    assert 0 in steps
    assert not steps >= set(range(8))
