"""`check --against` compares with a stored run, and with `--bisect` serves `git bisect run`."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
from console import assert_trouble

from support import ROOT, jobs
from support.jobs import run_firstdiff

# It seeds nothing and runs past the stored steps, so it agrees only if it is recorded as the stored run was.
JOB = """
import firstdiff, random, torch
weight = torch.randn(8).add(random.random()).requires_grad_()
for step in range(4):
    (weight * {factor}).square().sum().backward()
    firstdiff.step()
"""
HISTORY = {
    "good": JOB.format(factor=2),
    "broken": "import missing_module",
    "broken still": "raise SystemExit(1)",
    "repaired": JOB.format(factor="1 * 2"),
    "faulty": JOB.format(factor=3),
    "later": JOB.format(factor=3) + "# A comment.",
}
COMMAND = jobs.python("train.py")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    folder, stored = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("stored")

    def git(*words):
        isolated = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_DIR": None, "GIT_WORK_TREE": None, "GIT_INDEX_FILE": None}
        done = jobs.run("git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words, cwd=folder, env=isolated)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    git("init")
    for title, source in HISTORY.items():
        (folder / "train.py").write_text(source)
        git("add", "train.py")
        git("commit", "-m", title)
        if title == "good":
            options = "-o", stored, "--deterministic", "--steps", "1:3"
            assert run_firstdiff("record", *options, "--", *COMMAND, cwd=folder).returncode == 0
    return SimpleNamespace(git=git, stored=stored)


def test_git_finds_the_faulty_commit_and_skips_broken_ones(project):
    files = sorted(project.stored.rglob("*"))
    project.git("bisect", "start", "HEAD", f"HEAD~{len(HISTORY) - 1}")
    done = project.git("bisect", "run", "firstdiff", "check", "--against", project.stored, "--bisect", "--", *COMMAND)
    assert project.git("log", "-1", "--format=%s", "refs/bisect/bad").stdout == "faulty\n"
    assert "git bisect skip" in project.git("bisect", "log").stdout
    assert "using --deterministic --steps 1:3" in done.stderr
    assert "cause[argument]" in done.stdout
    assert sorted(project.stored.rglob("*")) == files


@pytest.mark.parametrize(
    "words",
    [["--bisect", "--", "false"], ["--bisect", "--", "true"], ["--tolerence", "1", "--bisect", "--", "true"]],
)
def test_what_cannot_be_judged_convicts_no_commit(good, words):
    assert run_firstdiff("check", "--against", good, *words).returncode == 125


def test_a_comparison_that_is_inconclusive_is_skipped(project, tmp_path):
    cut = shutil.copytree(project.stored, tmp_path / "cut")
    (trace,) = cut.glob("process-*")
    trace.write_bytes(trace.read_bytes()[:-20])
    (tmp_path / "train.py").write_text(HISTORY["good"])
    options = "--against", cut, "--bisect", "--json", "--steps", "1:3", "--keep", "kept"
    done = run_firstdiff("check", *options, "--", *COMMAND, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (125, "inconclusive")
    assert [path.name for path in (tmp_path / "kept").iterdir()] == ["b"]


def test_the_sample_script_of_the_reference_names_the_line(project, tmp_path):
    (script,) = re.findall("```python(.*?)```", (ROOT / "docs/reference/scripts.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(HISTORY["faulty"])
    (tmp_path / "good").symlink_to(project.stored)
    done = jobs.run(*jobs.python("-c", script.replace('"python"', repr(sys.executable))), cwd=tmp_path)
    assert done.stdout.splitlines()[:2] == ["diverged", f"{tmp_path}/train.py:5"], done.stdout + done.stderr


def test_the_stored_run_is_checked_before_the_job_runs(empty, tmp_path):
    for stored, phrase in ((empty, "recorded nothing"), (tmp_path / "absent", "absent")):
        done = run_firstdiff("check", "--against", stored, "echo", "job ran", "--bisect")
        assert_trouble(done, phrase)
        assert "job ran" not in done.stderr
