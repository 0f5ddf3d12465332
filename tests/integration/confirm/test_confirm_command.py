"""What `confirm` runs, refuses, writes and concludes, on a job that starts in no time."""

import ast
import json
import signal
import subprocess
import time
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import load_file

import firstdiff
from support import jobs

PACKAGE = Path(firstdiff.__file__).parent


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    program = tmp_path_factory.mktemp("tiny") / "tiny_job"
    source, library = Path(__file__).with_name("tiny_job.c"), PACKAGE / "lib"
    flags = [f"-I{PACKAGE / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lfirstdiff"]
    done = jobs.run("cc", source, "-o", program, *flags)
    assert done.returncode == 0, done.stderr
    return program


class Bench:
    """The job runs in `home`, and `confirm` in `elsewhere`."""

    def __init__(self, folder, job):
        self.job, self.home, self.elsewhere = job, folder / "home", folder / "elsewhere"
        self.a, self.b = folder / "a", folder / "b"
        self.home.mkdir()
        self.elsewhere.mkdir()

    def record(self, a, b, *options, env=None):
        for run, command in ((self.a, a), (self.b, b)):
            words = [self.job, command] if isinstance(command, str) else command
            done = jobs.run("firstdiff", "record", "-o", run, *options, "--", *words, cwd=self.home, env=env)
            assert done.returncode == 0, done.stderr
        (self.home / "finished").unlink()

    def confirm(self, *options, **how):
        return jobs.run("firstdiff", "confirm", self.a, self.b, *options, **{"cwd": self.elsewhere, **how})

    def report(self, *options, **how):
        done = self.confirm("--json", *options, **how)
        report = json.loads(done.stdout)
        assert done.returncode == ["identical", "diverged", "inconclusive"].index(report["verdict"])
        return report

    def assert_refused(self, *options, says):
        done = self.confirm(*options)
        assert (done.returncode, done.stdout) == (2, "")
        assert says in done.stderr
        assert "rerunning" not in done.stderr
        assert not list(self.elsewhere.glob("firstdiff-confirm*"))


@pytest.fixture
def bench(tmp_path, job):
    return Bench(tmp_path, job)


def contents(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


def one_line(text):
    return " ".join(text.split())


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


def wait_for(condition):
    deadline = time.monotonic() + jobs.TIME_LIMIT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_says_what_it_runs_saves_the_op_and_stops_the_jobs_there(bench):
    bench.record("none", "kernel")
    before = contents(bench.a, bench.b)
    done = bench.confirm()
    assert done.returncode == 1
    assert done.stderr.index(f"$ {bench.job} kernel") < done.stderr.index("rerunning A")
    assert str(bench.home) in done.stderr
    for phrase in ("1 element of 32 differs", "row 1; column 3", "1.5 in A, -1.5 in B", "bit 31 differs, in the sign"):
        assert phrase in one_line(done.stdout)
    saved = load_file(bench.elsewhere / "firstdiff-confirm" / "a" / "op.safetensors")
    start = numpy.arange(1, 33, dtype="float32").reshape(4, 8)
    numpy.testing.assert_array_equal(saved["input.self"], start / 4)
    numpy.testing.assert_array_equal(saved["output.self"], start / 8)
    assert not list(bench.home.iterdir())
    assert contents(bench.a, bench.b) == before


def test_swapped_rows_are_a_permutation(bench):
    bench.record("none", "swap")
    same, swapped = bench.report()["tensors"]
    assert (same["title"], same["equal"]) == ("input.self", True)
    assert (swapped["differing"], swapped["permutation"], swapped["permuted_dimension"]) == (16, True, 0)
    assert swapped["dimensions"][0] == {"count": 2, "first": [0, 1], "last": 1}
    assert (swapped["max_absolute_error"], swapped["max_relative_error"]) == (1, 8)


@pytest.mark.parametrize(
    ("fault", "verdict", "outcome", "conclusion"),
    [
        ("kernel", "diverged", "followed", "another_kernel"),
        ("noise", "diverged", "other_results", "nondeterministic_kernel"),
        ("once", "diverged", "followed", "one_off_fault"),
        ("glitch", "inconclusive", "other_results", "one_off_fault"),
    ],
)
@pytest.mark.parametrize("side", "ab")
def test_replays_tell_the_kinds_of_fault_apart(bench, side, fault, verdict, outcome, conclusion):
    (bench.home / "glitch").touch()
    bench.record(*((fault, "none") if side == "a" else ("none", fault)))
    (bench.home / "glitch").unlink()
    report = bench.report("--replays", "4")
    assert (report["verdict"], report["replay"]["conclusion"]) == (verdict, conclusion)
    assert (report["reruns"][side]["outcome"], report["reruns"][side]["replays"]) == (outcome, 4)
    assert fault == "kernel" or f"In run {side.upper()}" in report["replay"]["summary"]


@pytest.mark.parametrize(
    ("change", "account"),
    [
        ("other_start", "input.self of tiny::scale_ is not as it was recorded. It first departs at step 0"),
        ("skip", "it went on without reaching tiny::scale_ of step 2"),
        ("fail", "it exited with status 3 without reaching"),
    ],
)
def test_a_rerun_that_does_not_follow_its_trace_proves_nothing(bench, change, account):
    bench.record("none", "kernel")
    (bench.home / change).touch()
    done = bench.confirm()
    assert done.returncode == 2
    assert f"The rerun of B does not follow its trace: {account}" in one_line(done.stdout)
    assert "not replayed" in done.stdout
    assert not (bench.home / "finished").exists()


def test_identical_runs_are_not_run_again(bench):
    bench.record("none", "none")
    assert bench.report()["verdict"] == "identical"
    assert not list(bench.elsewhere.iterdir())


def test_each_rerun_gets_its_recorded_variables(bench):
    bench.record("variable", ["env", "MKL_FAULT=1", bench.job, "variable"])
    # The recorded command would set it again in any case.
    assert bench.report("--command-b", f"{bench.job} variable")["verdict"] == "diverged"
    done = bench.confirm(env={"MKL_FAULT": "1"})
    assert done.returncode == 1
    assert "without MKL_FAULT" in done.stderr


def test_the_right_attempt_of_a_restarted_job_is_saved(bench):
    bench.record(*(["sh", "-c", f"{bench.job} none; {bench.job} {fault}"] for fault in ("none", "kernel")))
    report = bench.report()
    assert (report["verdict"], report["reruns"]["b"]["outcome"]) == ("diverged", "followed")


def test_nothing_is_overwritten_or_put_inside_a_run(bench, tmp_path):
    bench.record("none", "kernel")
    (bench.elsewhere / "mine").write_text("kept")
    before = contents(bench.a, bench.b, bench.elsewhere)
    (tmp_path / "link").symlink_to(bench.b)
    bench.assert_refused("-o", bench.elsewhere, says="is not empty")
    bench.assert_refused("-o", "mine", says="cannot save into")
    bench.assert_refused("-o", bench.a / "new" / "deeper", says="inside a run")
    bench.assert_refused("-o", tmp_path / "link" / "new", says="inside a run")
    assert Path(bench.report(cwd=bench.a, env={"TMPDIR": str(tmp_path)})["folder"]).parent == tmp_path
    assert contents(bench.a, bench.b, bench.elsewhere) == before
    folders = [bench.report(*options)["folder"] for options in ((), (), ("-o", "new/deeper"))]
    assert folders == [
        str(bench.elsewhere / name) for name in ("firstdiff-confirm", "firstdiff-confirm-2", "new/deeper")
    ]


def test_bad_options_run_nothing(bench):
    bench.record("none", "kernel")
    bench.assert_refused("--finding", "2", says="there is no finding 2")
    bench.assert_refused("--replays", "1", says="--replays takes a whole number from 2")
    bench.assert_refused("--dump-limit", "1X", says="--dump-limit takes a number of bytes")
    done = bench.confirm("--dry-run")
    assert (done.returncode, "rerunning" in done.stderr, f"$ {bench.job} none" in done.stderr) == (2, False, True)
    assert not list(bench.elsewhere.iterdir())


def test_an_op_beyond_the_limit_is_not_saved(bench):
    bench.record("none", "kernel")
    report = bench.report("--dump-limit", "200")
    assert (report["verdict"], report["tensors"]) == ("inconclusive", [])
    assert "raise --dump-limit" in report["reruns"]["a"]["summary"]


@pytest.mark.parametrize(
    ("function", "says"),
    [
        ('int gethostname(char *name, size_t size) { strncpy(name, "far-away", size); return 0; }', "another machine"),
        ("unsigned getuid(void) { return 54321; }", "another user"),
    ],
)
def test_a_foreign_run_needs_force(bench, tmp_path, function, says):
    source, disguise = tmp_path / "disguise.c", tmp_path / "disguise.so"
    source.write_text(f"#include <string.h>\n{function}\n")
    assert jobs.run("cc", "-shared", "-fPIC", source, "-o", disguise).returncode == 0
    commands = (["env", "-u", "LD_PRELOAD", bench.job, fault] for fault in ("none", "kernel"))
    bench.record(*commands, env={"LD_PRELOAD": str(disguise)})
    bench.assert_refused(says=says)
    assert bench.report("--force")["verdict"] == "diverged"


def test_a_masked_secret_must_be_given_again(bench):
    bench.record("none", [bench.job, "kernel", "tiny::scale_", "--token", "hunter22"])
    bench.assert_refused(says="--command-b")
    assert bench.report("--command-b", f"{bench.job} kernel")["verdict"] == "diverged"
    assert "hunter22" not in str(bench.report("--command-b", f"TOKEN=hunter22 {bench.job} kernel"))


def test_a_directory_that_is_gone_is_named(bench):
    bench.record("none", "kernel")
    bench.home.rmdir()
    bench.assert_refused(says=f"'{bench.home}', which is gone")


def test_names_from_a_trace_stay_data(bench):
    name = 'x"; raise SystemExit(7) #\\\n\x1b[31m'
    bench.record(*([bench.job, fault, name] for fault in ("none", "kernel")))
    done = bench.confirm()
    assert done.returncode == 1
    assert "\x1b" not in done.stdout + done.stderr
    script = ast.parse((bench.elsewhere / "firstdiff-confirm" / "reproduce.py").read_text())
    constants = {ast.unparse(node.targets[0]): node.value for node in script.body if isinstance(node, ast.Assign)}
    assert constants["OP"].value == name


@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGKILL])
def test_no_process_of_the_job_is_left_behind(bench, number):
    bench.record("none", "kernel")
    stray = bench.home / "stray"
    daemon = "(setsid sh -c 'trap \"\" TERM; echo $$ > pid; mv pid stray; exec sleep 600' &)"
    then = "sleep 600" if number else f"until test -e stray; do sleep 0.01; done; {bench.job} none"
    command = ["firstdiff", "confirm", bench.a, bench.b, "--command-a", f"{daemon}; {then}"]
    with subprocess.Popen(command, cwd=bench.elsewhere, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as ours:
        wait_for(stray.exists)
        if number:
            ours.send_signal(number)
        assert ours.wait(jobs.TIME_LIMIT_S) == (-number if number else 1)
    wait_for(lambda: not is_alive(int(stray.read_text())))


def test_record_dumps_within_one_limit_for_all_processes(bench):
    twice = ["sh", "-c", f"{bench.job} none; {bench.job} none"]
    bench.record(twice, twice, "--dump", "scale_", "--dump", "weight")
    assert len(list((bench.a / "tensors").glob("*.safetensors"))) == 2 * 2 * 5
    assert set(load_file(bench.a / "tensors" / "rank0-step0-op3-parameter-weight.safetensors")) == {"value"}
    small = bench.elsewhere / "small"
    done = jobs.run(
        "firstdiff", "record", "-o", small, "--dump", "*", "--dump-limit", "8K", "--", *twice, cwd=bench.home
    )
    assert done.returncode == 0
    assert "the limit of 8192 bytes was reached" in done.stderr
    assert 7000 < sum(path.stat().st_size for path in small.rglob("*.safetensors")) <= 8192
    assert firstdiff.diff(bench.a, small).verdict == "identical"


def test_record_says_when_a_pattern_matches_nothing(bench):
    done = jobs.run("firstdiff", "record", "-o", bench.a, "--dump", "mm", "--", bench.job, "none", cwd=bench.home)
    assert (done.returncode, "--dump saved nothing" in done.stderr) == (0, True)
    done = jobs.run("firstdiff", "record", "-o", bench.b, "--dump-limit", "1G", "--", "true")
    assert (done.returncode, "needs --dump" in done.stderr, bench.b.exists()) == (2, True, False)
