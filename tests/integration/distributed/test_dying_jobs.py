"""What a run holds, and what `show` says, after its job is killed, crashes or hangs."""

import json
import linecache
import os
import signal
import subprocess
import time

import failing_job
import pytest
from failing_job import FAULTY_STEP

from support import jobs


def command(run, trouble, *options):
    return ["firstdiff", "record", "-o", run, *options, "--", *jobs.python(failing_job.__file__, trouble, ranks=2)]


@pytest.mark.parametrize("trouble", ["kill", "crash"])
def test_the_fatal_op_is_named(tmp_path, trouble):
    assert jobs.run(*command(tmp_path, trouble)).returncode != 0
    _, dead = jobs.report("show", tmp_path)["processes"]
    assert (dead["rank"], len(dead["steps"])) == (1, FAULTY_STEP)
    last = dead["last_op"]
    assert (last["op"], last["step"], last["running"]) == ("job::fatal", FAULTY_STEP, True)
    assert "job::fatal, begun and not ended" in jobs.run("firstdiff", "show", tmp_path).stdout
    report = jobs.report("diff", tmp_path, tmp_path)
    assert (report["verdict"], report["compared"]["steps"]) == ("inconclusive", FAULTY_STEP)


def wait_for_standoff(run):
    deadline = time.monotonic() + jobs.TIME_LIMIT_S
    while time.monotonic() < deadline:
        shown = json.loads(jobs.run("firstdiff", "show", run, "--json").stdout or "{}")
        waits = [one["waiting_in"] and one["waiting_in"]["step"] for one in shown.get("processes", [])]
        if waits == [FAULTY_STEP, None] and len(shown["processes"][1]["steps"]) == FAULTY_STEP:
            time.sleep(0.5)
            return jobs.report("show", run)
        time.sleep(0.2)
    pytest.fail("the ranks never stood still")


@pytest.mark.parametrize("level", ["full", "light"])
def test_a_hang_shows_who_waits_for_whom_before_and_after_the_kill(tmp_path, level):
    words = map(str, command(tmp_path, "hang", "--level", level))
    with subprocess.Popen(words, env=jobs.environment(), stderr=subprocess.DEVNULL) as job:
        try:
            alive = wait_for_standoff(tmp_path)
            for process in alive["processes"]:
                os.kill(process["pid"], signal.SIGSTOP)
            for process in alive["processes"]:
                os.kill(process["pid"], signal.SIGKILL)
        finally:
            job.terminate()
    for shown in (alive, jobs.report("show", tmp_path)):
        waiting, sleeping = shown["processes"]
        assert waiting["waiting_in"]["op"] == "c10d::allreduce_"
        assert "all_reduce" in linecache.getline(failing_job.__file__, waiting["waiting_in"]["user_line"]["line"])
        assert level == "light" or sleeping["last_op"]["op"] == "aten::cos"
        (standoff,) = shown["standoffs"]
        assert (standoff["launched"], standoff["not_launched"]) == ([0], [1])
