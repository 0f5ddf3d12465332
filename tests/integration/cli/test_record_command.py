"""What `record` gives the job, and what it passes back."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from console import DEMO_JOB, assert_trouble

from support import jobs
from support.jobs import run_firstdiff

PRINT_ENVIRONMENT = jobs.python("-c", "import json, os; print(json.dumps(dict(os.environ)))")
PINS = ["PYTHONHASHSEED", "CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO", "NCCL_PROTO", "MKL_CBWR"]
PINS += ["NVTE_ALLOW_NONDETERMINISTIC_ALGO", "FLASH_ATTENTION_DETERMINISTIC"]


def test_streams_and_status_pass_through(tmp_path):
    done = run_firstdiff("record", "-o", tmp_path, "--", "sh", "-c", "cat; echo aside >&2; exit 7", input="typed")
    assert (done.returncode, done.stdout) == (7, "typed")
    assert done.stderr.startswith("aside\n")
    assert json.loads(run_firstdiff("show", tmp_path, "--json").stdout)["exit_status"] == 7


def test_options_after_the_command_are_the_jobs(tmp_path):
    assert run_firstdiff("record", "-o", tmp_path, "echo", "-o", "--help", "--", "").stdout == "-o --help -- \n"


def test_the_job_is_told_where_and_what_to_record(tmp_path):
    words = ["record", "-o", "runs/one", "--steps", "2:", "--deterministic", "--", *PRINT_ENVIRONMENT]
    done = run_firstdiff(*words, cwd=tmp_path, env={**dict.fromkeys(PINS), "PYTHONPATH": "/mine", "NCCL_ALGO": "Tree"})
    seen = json.loads(done.stdout)
    assert seen["FIRSTDIFF_RUN"] == str(tmp_path.resolve() / "runs" / "one")
    assert (seen["FIRSTDIFF_STEPS"], seen["FIRSTDIFF_DETERMINISTIC"]) == ("2:", "1")
    boot, inherited = seen["PYTHONPATH"].split(":")
    assert (Path(boot) / "sitecustomize.py").exists()
    assert inherited == "/mine"
    assert "kept your NCCL_ALGO=Tree" in done.stderr
    assert all(f"{name}={seen[name]}" in done.stderr for name in PINS)


def test_nothing_is_pinned_or_left_over_unasked(tmp_path):
    stale = {"FIRSTDIFF_STEPS": "1:2", "FIRSTDIFF_DETERMINISTIC": "1", "FIRSTDIFF_PYTHON": "python3"}
    done = run_firstdiff("record", "-o", tmp_path, "env", env={**dict.fromkeys([*PINS, "PYTHONPATH"]), **stale})
    seen = dict(line.partition("=")[::2] for line in done.stdout.splitlines())
    assert not seen.keys() & {*PINS, *stale}
    assert ":" not in seen["PYTHONPATH"]


def test_an_empty_python_path_does_not_become_the_working_directory(tmp_path):
    done = run_firstdiff("record", "-o", tmp_path, "--", *PRINT_ENVIRONMENT, env={"PYTHONPATH": ""})
    (boot,) = json.loads(done.stdout)["PYTHONPATH"].split(":")
    assert (Path(boot) / "sitecustomize.py").exists()


def test_the_console_script_leaves_no_mark_on_the_job(tmp_path):
    job = ["sh", "-c", "grep -E 'Sig(Ign|Blk)' /proc/self/status; echo ${LC_CTYPE-unset}; ls /proc/self/fd"]
    env = jobs.environment({"LANG": "C", "LC_ALL": None, "LC_CTYPE": None})
    recorded = [sys.executable, "-m", "firstdiff", "record", "-o", tmp_path, "--", *job]
    assert subprocess.check_output(recorded, env=env) == subprocess.check_output(job, env=env)


@pytest.mark.parametrize(
    ("program", "status", "phrase"),
    [
        ("no-such-command", 127, "command not found"),
        ("train.py", 127, "put `python` before it"),
        ("python train.py", 127, "separate words"),
        ("./notes", 126, "make it executable"),
    ],
)
def test_a_command_that_cannot_start_leaves_the_folder_free(program, status, phrase, tmp_path):
    (tmp_path / "notes").touch()
    done = run_firstdiff("record", "-o", "run", "--", program, cwd=tmp_path)
    assert done.returncode == status
    assert phrase in done.stderr
    assert run_firstdiff("record", "-o", "run", "--", "true", cwd=tmp_path).returncode == 0


def test_nothing_is_overwritten(tmp_path, empty):
    shutil.copytree(empty, tmp_path / "run")
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "thesis").write_text("years")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for folder, phrase in [("run", "already holds a run"), ("work", "other files"), ("work/thesis", "is a file")]:
        assert_trouble(run_firstdiff("record", "-o", folder, "--", "echo", "ran", cwd=tmp_path), phrase, "new or empty")
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_an_empty_recording_lists_the_likely_causes(tmp_path):
    done = run_firstdiff("record", "-o", tmp_path, "--steps", "900:", "--", *jobs.python("-c", "pass"))
    assert done.returncode == 0
    for phrase in ["nothing was recorded", "never imported torch", "-I, -E or -S", "PYTHONPATH", "--steps 900:"]:
        assert phrase in done.stderr


def test_without_a_compiler_the_remedy_is_named(tmp_path, no_compiler):
    done = run_firstdiff("record", "-o", tmp_path, "--", sys.executable, DEMO_JOB, "--steps", "1", env=no_compiler)
    assert "C++ compiler" in done.stderr
    assert "nothing was recorded" in done.stderr
    assert "never imported torch" not in done.stderr


def test_a_copied_binary_says_what_it_lacks(tmp_path):
    copy = shutil.copy(shutil.which("firstdiff"), tmp_path)
    done = run_firstdiff("record", "-o", tmp_path / "run", "true", executable=copy)
    assert_trouble(done, "Python package", "link")
    assert not (tmp_path / "run").exists()


def test_a_closed_stderr_does_not_cost_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    assert run_firstdiff("record", "-o", tmp_path, "sh", "-c", "exit 5", stderr=writer).returncode == 5
    os.close(writer)
