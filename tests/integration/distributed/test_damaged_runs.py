"""A real two-rank run, with any one of its files cut, garbled, lost or swapped for another run's."""

import random
import shutil

import failing_job
import pytest
from failing_job import FAULTY_STEP

import firstdiff
from support import jobs

TRIALS = 150


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, words in (("good", []), ("again", []), ("bad", ["scale"])):
        jobs.record(folder / name, jobs.python(failing_job.__file__, *words, ranks=2))
    return folder


def cut(path, chance):
    path.write_bytes(path.read_bytes()[: chance.randrange(path.stat().st_size)])


def flip(path, chance):
    data = bytearray(path.read_bytes())
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


def lose(path, _chance):
    path.unlink()


def harmed_copies(run, folder, pattern, trials=TRIALS):
    chance = random.Random(0)
    for trial in range(trials):
        copy = shutil.copytree(run, folder / str(trial))
        chance.choice([cut, cut, flip, flip, flip, lose])(chance.choice(sorted(copy.glob(pattern))), chance)
        yield copy
        shutil.rmtree(copy)


def test_a_harmed_run_is_neither_identical_nor_diverged(runs, tmp_path):
    assert firstdiff.diff(runs / "good", runs / "again").verdict == "identical"
    for copy in harmed_copies(runs / "again", tmp_path, "*.fdt"):
        report = firstdiff.diff(runs / "good", copy)
        assert (report.verdict, bool(report.raw["lacking"])) == ("inconclusive", True), str(report)
        for question in ("replicas", "races"):
            assert jobs.report(question, copy)["verdict"] == "inconclusive"
        assert jobs.run("firstdiff", "show", copy, "--ops").returncode in (0, 2)


def is_the_fault(finding):
    return (finding.cause, finding.step, finding.rank) == ("argument", FAULTY_STEP, 1)


def test_harm_may_hide_a_fault_and_never_invents_one(runs, tmp_path):
    found = 0
    for copy in harmed_copies(runs / "bad", tmp_path, "*.fdt"):
        report = firstdiff.diff(runs / "good", copy)
        assert report.verdict != "identical"
        found += any(map(is_the_fault, report.findings))
        for finding in report.findings:
            assert is_the_fault(finding) or (finding.cause, finding.confidence) == ("upstream", "low"), str(report)
    assert found > TRIALS / 4


def test_a_harmed_copy_of_the_source_changes_no_finding(runs, tmp_path):
    for copy in harmed_copies(runs / "bad", tmp_path, "sources/*", 40):
        (finding,) = firstdiff.diff(runs / "good", copy).findings
        assert is_the_fault(finding)


def trace_of(run, rank):
    (process,) = (one for one in jobs.report("show", run)["processes"] if one["rank"] == rank)
    return run / process["file"]


def test_a_rank_of_another_run_does_not_stand_in(runs, tmp_path):
    mixed = shutil.copytree(runs / "again", tmp_path / "mixed")
    trace_of(mixed, 1).unlink()
    stranger = shutil.copy(trace_of(runs / "bad", 1), mixed)
    report = firstdiff.diff(runs / "good", mixed)
    assert (report.verdict, report.compared.ranks) == ("inconclusive", 1)
    assert any("mixes the files of 2 runs" in line and stranger[-20:] in line for line in report.warnings)


def test_two_whole_runs_in_one_folder_are_not_taken_for_a_restart(runs, tmp_path):
    for name in ("again", "bad"):
        shutil.copytree(runs / name, tmp_path, dirs_exist_ok=True)
    report = firstdiff.diff(runs / "good", tmp_path)
    assert report.verdict == "inconclusive"
    assert any("none was used" in line for line in report.warnings)


def test_a_copy_that_was_taken_early_gives_way_to_the_whole_one(runs, tmp_path):
    for node in ("first", "second"):
        shutil.copytree(runs / "again", tmp_path / node)
    cut(trace_of(tmp_path / "first", 0), random.Random(1))
    assert firstdiff.diff(runs / "good", tmp_path).verdict == "identical"
