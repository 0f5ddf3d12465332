"""Runs real jobs and the real command, for the tests that need other processes."""

import json
import os
import socket
import subprocess
import sys

TIME_LIMIT_S = 300


def environment(changes=None):
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **(changes or {})}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*command, env=None, cwd=None):
    words = [str(word) for word in command]
    return subprocess.run(words, env=environment(env), cwd=cwd, capture_output=True, text=True, timeout=TIME_LIMIT_S)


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
