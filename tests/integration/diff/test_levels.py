"""Light runs and runs that keep their last steps: they say when, and which steps to record to learn why."""

import functools

import level_jobs
import pytest
from level_jobs import FAULTY_STEP, KEPT, LEVELS, STEPS, train

import firstdiff
from support import jobs

cheap_levels = pytest.mark.parametrize("level", ["light", "last"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def record(level, fault=None, only=None, **options):
        folder = tmp_path_factory.mktemp("run")
        with firstdiff.record(folder, steps=only, **LEVELS[level]):
            train(fault, **options)
        return folder

    return record


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = jobs.run(*jobs.python(level_jobs.__file__, folder, ranks=2))
    assert done.returncode == 0, done.stderr
    return folder


@cheap_levels
@pytest.mark.parametrize("other", LEVELS)
def test_equal_runs_are_identical_at_any_two_levels(run, level, other):
    report = firstdiff.diff(run(level), run(other, evaluates=True))
    assert (report.verdict, report.compared.steps) == ("identical", STEPS), str(report)


@cheap_levels
@pytest.mark.parametrize("fault", ["data", "forward", "backward", "rate"])
def test_the_steps_that_the_report_names_show_the_cause(run, level, fault):
    report = firstdiff.diff(run(level), run(level, fault))
    first, steps = report.findings[0], report.raw["level"]["record_a"]
    assert (report.verdict, first.cause, first.step) == ("diverged", "upstream", FAULTY_STEP), str(report)
    assert f"--steps {steps}" in first.next
    (found,) = firstdiff.diff(run("full", only=steps), run("full", fault, only=steps)).findings
    assert found.step == FAULTY_STEP
    assert found.cause != "upstream"


@pytest.mark.parametrize(
    ("fault", "value"),
    [("data", "input of the model"), ("forward", "output of 2"), ("backward", "gradient 0."), ("rate", "parameter 0.")],
)
def test_a_light_run_names_the_first_boundary_that_differs(run, fault, value):
    report = firstdiff.diff(run("light"), run("light", fault))
    assert f"to differ is the {value}" in report.findings[0].summary
    assert report.raw["coverage"] is None


def test_an_evaluation_in_one_light_run_is_not_blamed(run):
    (finding,) = firstdiff.diff(run("light"), run("light", "backward", evaluates=True)).findings
    assert "the gradient 0." in finding.summary


def test_a_fault_in_the_kept_steps_has_its_cause(run):
    for step in (STEPS - KEPT, STEPS - 1):
        (finding,) = firstdiff.diff(run("last"), run("last", "forward", at=step)).findings
        assert (finding.cause, finding.step, finding.module) == ("argument", step, "2")


def test_runs_that_share_no_kept_step_are_compared_by_their_digests(run):
    assert firstdiff.diff(run("last"), run("last", steps=STEPS - KEPT - 1)).verdict == "identical"
    shorter = run("last", "forward", at=2, steps=STEPS - KEPT - 1)
    assert [finding.step for finding in firstdiff.diff(run("last"), shorter).findings] == [2]
    assert firstdiff.diff(run("last"), shorter, tolerance=0.5).verdict == "inconclusive"


def test_other_names_in_dropped_steps_are_no_difference(run, tmp_path):
    with firstdiff.record(tmp_path / "renamed", last=KEPT):
        train(wrap=lambda model: level_jobs.nn.Sequential(model))
    assert firstdiff.diff(run("last"), tmp_path / "renamed").verdict == "identical"


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_light_run_names_the_rank(ranks, fault):
    (finding,) = firstdiff.diff(ranks / "light-None", ranks / f"light-{fault}").findings
    assert (finding.step, finding.rank, finding.confidence) == (FAULTY_STEP, 1, "high")


def test_digests_name_the_rank_only_if_it_differs_alone(ranks):
    forward, backward = (
        firstdiff.diff(ranks / "last-None", ranks / f"last-{fault}").findings[0] for fault in ("forward", "backward")
    )
    assert (forward.step, forward.rank, forward.confidence) == (FAULTY_STEP, 1, "medium")
    assert (backward.step, backward.confidence) == (FAULTY_STEP, "low")


@cheap_levels
def test_replicas_give_a_verdict_and_no_cause(ranks, level):
    healthy = jobs.report("replicas", ranks / f"{level}-None")
    assert healthy["verdict"] == "identical"
    assert not any("Nothing synchronises" in warning for warning in healthy["warnings"])
    report = jobs.report("replicas", ranks / f"{level}-weight")
    assert (report["verdict"], report["drifted"]) == ("diverged", ["3.weight"])
    (finding,) = report["findings"]
    assert (finding["cause"], finding["confidence"]) == ("upstream", "low")
    assert finding["step"] == (FAULTY_STEP if level == "light" else STEPS - KEPT)


def test_a_light_run_cannot_rule_out_races(ranks):
    assert jobs.report("races", ranks / "light-None")["verdict"] == "inconclusive"


@cheap_levels
def test_a_nan_is_found_and_not_placed(run, level):
    (finding,) = jobs.report("show", run(level, "nan"), "--nan")["findings"]
    assert (finding["step"], finding["confidence"]) == (FAULTY_STEP if level == "light" else STEPS - KEPT, "low")


@cheap_levels
def test_every_output_is_written_and_nothing_is_rerun(run, level, tmp_path):
    pair = run(level), run(level, "forward")
    outputs = {name: tmp_path / name for name in ("html", "perfetto", "evidence")}
    report = firstdiff.diff(*pair, **outputs)
    assert all(path.stat().st_size for path in outputs.values())
    assert firstdiff.explain(outputs["evidence"]).findings[0].summary == report.findings[0].summary
    done = jobs.run("firstdiff", "confirm", *pair)
    assert done.returncode == 2
    assert f"--steps {FAULTY_STEP - 1}:{FAULTY_STEP + 1}" in done.stderr


@pytest.mark.parametrize("words", ["--level heavy", "--last 0", "--last x", "--level light --dump *"])
def test_bad_options_are_refused(tmp_path, words):
    done = jobs.run("firstdiff", "record", "-o", tmp_path / "run", *words.split(), "--", "true")
    assert done.returncode == 2
    assert words.split()[0] in done.stderr
    assert not (tmp_path / "run").exists()
