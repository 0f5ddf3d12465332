"""Runs real jobs and the real command, for the tests that need other processes."""

import json
import os
import socket
import subprocess
import sys

from support import ROOT

# Only so that a hang fails, instead of stalling the whole suite.
TIME_LIMIT_S = 300


def environment(changes=None):
    """This process's environment, in which a job can import `support` too. A change to None removes a variable."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return {
        name: str(value) for name, value in {**os.environ, **defaults, **(changes or {})}.items() if value is not None
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*command, env=None, **options):
    """The options are those of subprocess.run. Unless they say otherwise, the output is captured as text."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.run([str(word) for word in command], env=environment(env), timeout=TIME_LIMIT_S, **options)


def run_firstdiff(*arguments, **options):
    return run("firstdiff", *arguments, **options)


def python(script, *arguments, ranks=1):
    """The command that runs a script, under torchrun if there are several ranks."""
    if ranks == 1:
        return [sys.executable, script, *arguments]
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}"
    return [sys.executable, *torchrun.split(), script, *arguments]


def record(folder, command, *options, env=None):
    done = run("firstdiff", "record", "-o", folder, *options, "--", *command, env=env)
    assert done.returncode == 0, done.stderr
    return done


def report(*arguments):
    done = run("firstdiff", *arguments, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)
