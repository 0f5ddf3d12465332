"""Unedited jobs under `firstdiff record`: which processes are recorded, and what happens when things go wrong."""

import site
import sys
import venv
from pathlib import Path

import pytest

import firstdiff
from support import jobs
from support.audit import audit
from support.trace_reader import Process, problems_of, read_process, read_run

SCRIPT = Path(__file__).with_name("scripts") / "training.py"


def attempt(run, *words, env=None):
    return jobs.run("firstdiff", "record", "-o", run, "--", *jobs.python(SCRIPT, *words), env=env)


def trainers(run):
    return [process for process in read_run(run) if process.find(phase="backward")]


@pytest.fixture(scope="module")
def plain_output():
    return jobs.run(*jobs.python(SCRIPT)).stdout


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A run in an environment that has torch but no firstdiff, its own sitecustomize, and secrets."""
    folder = tmp_path_factory.mktemp("elsewhere")
    venv.create(folder / "env", symlinks=True)
    (packages,) = (folder / "env").glob("lib/python*/site-packages")
    (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
    # Not in site-packages, where the one in Debian's standard library would hide it.
    hooks = folder / "hooks"
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text("import sys; print('customized', file=sys.stderr)")
    secrets = {"HF_TOKEN": "hush-one", "NCCL_AUTH_KEY": "hush-two", "TORCH_HOME": "s3://me:hush-three@bucket/x"}
    command = [folder / "env/bin/python", SCRIPT, "--api-key", "hush-four", "db_password=hush-five", "--hub=hush-one"]
    done = jobs.record(folder / "run", command, env={**secrets, "UNRELATED": "hush-six", "PYTHONPATH": str(hooks)})
    return folder / "run", done


def test_a_job_in_another_environment_is_recorded_from_its_start(elsewhere, plain_output):
    run, done = elsewhere
    process = read_process(run)
    assert done.stdout == plain_output != ""
    assert (process.fate, audit(process), process.facts["process.python"]) == (
        "finished",
        [],
        str(run.parent / "env/bin/python"),
    )
    assert "record.joined_late" not in process.facts


def test_an_existing_sitecustomize_still_runs(elsewhere):
    assert elsewhere[1].stderr.count("customized") == 1


def test_secrets_are_never_stored(elsewhere):
    facts = {key: value for path in elsewhere[0].glob("*.fdt") for key, value in Process(path).facts.items()}
    assert "hush" not in repr(facts)
    assert facts["env.TORCH_HOME"] == "s3://***@bucket/x"
    for key in ("launch.command", "process.command"):
        assert facts[key].endswith("training.py --api-key *** db_password=*** --hub=***")


@pytest.mark.stacks
def test_portable_stacks_are_the_same_stacks(elsewhere, tmp_path):
    jobs.record(tmp_path, jobs.python(SCRIPT), env={"FIRSTDIFF_PORTABLE_STACKS": "1"})
    direct, portable = ([(op.name, op.stack) for op in read_process(run).ops] for run in (elsewhere[0], tmp_path))
    assert portable == direct


def test_torchrun(tmp_path):
    jobs.record(tmp_path, jobs.python(SCRIPT, ranks=2), "--steps", "1:3")
    ranks = read_run(tmp_path)
    assert [(process.rank, process.facts["process.world_size"]) for process in ranks] == [(0, "2"), (1, "2")]
    for process in ranks:
        assert [op.step for op in process.find("c10d::allreduce_", kind="wait")] == [1, 2]
        assert process.fate == "finished"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_started_by_multiprocessing(tmp_path, method):
    jobs.record(tmp_path / "run", jobs.python(SCRIPT, method, tmp_path / "store"))
    ranks = trainers(tmp_path / "run")
    assert [(process.rank, process.fate) for process in ranks] == [(0, "finished"), (1, "finished")]
    assert ranks[0].summaries[3]["digests"][3] == ranks[1].summaries[3]["digests"][3] != 0


def test_a_rank_whose_exception_multiprocessing_catches_has_not_finished(tmp_path):
    assert attempt(tmp_path / "run", "fork", tmp_path / "store", "raise").returncode == 1
    fates = [process.fate for process in trainers(tmp_path / "run")]
    assert "raised" in fates and "finished" not in fates


def test_children_forked_beside_a_busy_thread_go_on(tmp_path):
    assert jobs.record(tmp_path, jobs.python(SCRIPT.with_name("forking.py"))).stdout.split() == ["0"] * 16


def test_workers_are_no_ranks(tmp_path):
    jobs.record(tmp_path, jobs.python(SCRIPT, "fork-workers", "spawn-workers"))
    process = read_process(tmp_path)
    assert audit(process) == []
    batches = [op for op in process.find(kind="entry", phase="data") if op.writes[0].shape == (2, 6)]
    assert [(op.step, op.loader) for op in batches] == [(step, 1 + step // 4) for step in range(8)]


def test_deterministic_pins_every_generator(tmp_path):
    command = jobs.python(SCRIPT, "unseeded", "fork-workers")
    first, second = (jobs.record(tmp_path / name, command, "--deterministic") for name in "ab")
    assert first.stdout == second.stdout != jobs.run(*command).stdout
    assert first.stderr.count("seeded random, numpy and torch") == 1
    assert read_process(tmp_path / "a").facts["setting.deterministic_algorithms"] == "True"


@pytest.mark.parametrize(("trouble", "fate", "status"), [("raise", "raised", 1), ("kill", "killed", 137)])
def test_a_job_that_dies_keeps_its_finished_steps(tmp_path, trouble, fate, status):
    assert attempt(tmp_path, trouble).returncode in (status, 128 - status)
    process = read_process(tmp_path)
    assert (process.fate, list(process.summaries)) == (fate, [0, 1])


@pytest.mark.parametrize(("trouble", "cause"), [("vanish", "No such file"), ("fill", "File too large")])
def test_a_write_that_fails_stops_the_recording_and_not_the_job(tmp_path, plain_output, trouble, cause):
    run = tmp_path / "run"
    # Without the command, whose summary repeats the warning.
    run.mkdir()
    boot = Path(firstdiff.__file__).with_name("boot")
    done = jobs.run(*jobs.python(SCRIPT, trouble), env={"FIRSTDIFF_RUN": str(run), "PYTHONPATH": str(boot)})
    (warning,) = done.stderr.splitlines()
    assert "recording stopped at step 2, and the job goes on" in warning and cause in warning
    assert (done.returncode, done.stdout) == (0, plain_output)
    if trouble == "fill":
        (process,) = read_run(run)
        assert (process.fate, list(process.summaries)) == ("killed", [0, 1])


@pytest.mark.parametrize(("compiler", "message"), [("", "needs a C++ compiler"), ("/bin/false", "could not build")])
def test_with_no_working_compiler_the_job_runs_unrecorded(tmp_path, compiler, message):
    hidden = f"PATH={tmp_path} CXX={compiler} FIRSTDIFF_CACHE={tmp_path}/cache".split()
    done = jobs.run(
        *("firstdiff", "record", "-o", tmp_path / "run", "--", "env", *hidden),
        *(sys.executable, "-c", "import torch; print(torch.ones(2).sum().item())"),
    )
    (problem,) = problems_of(tmp_path / "run")
    assert message in problem and problem in done.stderr
    assert (done.stdout, read_run(tmp_path / "run")) == ("2.0\n", [])
