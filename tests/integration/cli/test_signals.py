"""Each signal reaches the job exactly once, and its fate comes back."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import termios

import pytest
from console import read_terminal

from support import jobs
from support.jobs import run_firstdiff

# It reports each signal, and ends at SIGALRM. The wakeup pipe gets a byte for each delivery, where a handler might
# run once for two. Pending signals are taken lowest first, so no duplicate can hide behind that SIGALRM.
LISTENER = jobs.python(
    "-c",
    """
import os, signal
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGALRM, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
print("ready", flush=True)
while (number := os.read(reader, 1)[0]) != signal.SIGALRM:
    print(signal.Signals(number).name, flush=True)
""",
)


def start(*words, **options):
    options = {"stdout": subprocess.PIPE, "text": True, "preexec_fn": reset_signals, **options}
    return subprocess.Popen(["firstdiff", *words], start_new_session=True, **options)


def reset_signals():
    """A test run in the background, or under nohup, has these ignored."""
    for number in signal.SIGHUP, signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGUSR1", "SIGTERM"])
def test_a_signal_sent_to_firstdiff_is_passed_on(name, tmp_path):
    with start("record", "-o", tmp_path, "--", *LISTENER) as recorder:
        assert recorder.stdout.readline() == "ready\n"
        recorder.send_signal(getattr(signal, name))
        assert recorder.stdout.readline() == f"{name}\n"
        recorder.send_signal(signal.SIGALRM)
        assert recorder.stdout.read() == ""
    assert recorder.returncode == 0


def while_stopped(recorder, action):
    """Let the job take a signal before firstdiff does, so that a duplicate could not merge with it."""
    recorder.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, recorder.pid, os.WSTOPPED)
    action()
    recorder.send_signal(signal.SIGALRM)
    recorder.send_signal(signal.SIGCONT)


def test_a_signal_sent_to_the_group_arrives_once(tmp_path):
    def interrupt():
        os.killpg(recorder.pid, signal.SIGINT)
        assert recorder.stdout.readline() == "SIGINT\n"

    with start("record", "-o", tmp_path, "--", *LISTENER) as recorder:
        assert recorder.stdout.readline() == "ready\n"
        recorder.send_signal(signal.SIGUSR1)  # once this has come through, firstdiff is all set up
        assert recorder.stdout.readline() == "SIGUSR1\n"
        while_stopped(recorder, interrupt)
        assert recorder.stdout.read() == ""


def test_ctrl_c_on_a_terminal_arrives_once(tmp_path):
    def take_terminal():
        reset_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def press_ctrl_c():
        os.write(master, b"\x03")
        assert b"SIGINT" in read_terminal(master, until=b"SIGINT")

    master, slave = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
    with start("record", "-o", tmp_path, "--", *LISTENER, preexec_fn=take_terminal, **streams) as recorder:
        os.close(slave)
        read_terminal(master, until=b"ready")
        recorder.send_signal(signal.SIGUSR1)
        read_terminal(master, until=b"SIGUSR1")
        while_stopped(recorder, press_ctrl_c)
        assert b"SIGINT" not in read_terminal(master)
    os.close(master)
    assert recorder.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_death_by_a_signal_is_passed_back(number, tmp_path):
    assert run_firstdiff("record", "-o", tmp_path, "sh", "-c", f"kill -{int(number)} $$").returncode == -number
    assert json.loads(run_firstdiff("show", tmp_path, "--json").stdout)["exit_status"] == 128 + number


def test_the_job_does_not_outlive_a_killed_firstdiff(tmp_path):
    with start("record", "-o", tmp_path, "--", *LISTENER) as recorder:
        assert recorder.stdout.readline() == "ready\n"
        recorder.kill()
        assert recorder.communicate(timeout=jobs.TIME_LIMIT_S)[0] == ""


def test_ignored_signals_stay_ignored(tmp_path):
    def ignore():
        for number in signal.SIGHUP, signal.SIGCHLD:
            signal.signal(number, signal.SIG_IGN)

    job = ["grep", "SigIgn", "/proc/self/status"]
    done = run_firstdiff("record", "-o", tmp_path, *job, preexec_fn=ignore)
    assert (done.returncode, done.stdout) == (0, subprocess.check_output(job, preexec_fn=ignore, text=True))


def test_an_interrupted_check_stops_and_cleans_up(tmp_path):
    with start("check", "--", *LISTENER, stderr=subprocess.PIPE, env=jobs.environment({"TMPDIR": tmp_path})) as checker:
        assert "ready\n" in iter(checker.stderr.readline, "")
        checker.send_signal(signal.SIGINT)
        assert checker.stderr.readline() == "SIGINT\n"
        checker.send_signal(signal.SIGALRM)
        assert "ready" not in checker.stderr.read()
    assert checker.returncode == -signal.SIGINT
    assert not any(tmp_path.iterdir())
