"""Runs real jobs and the real command, for the tests that need other processes."""

import json
import os
import socket
import subprocess
import sys

TIME_LIMIT_S = 300


def run(*command, env=None, cwd=None):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **(env or {})}
    words = [str(word) for word in command]
    return subprocess.run(words, env=environment, cwd=cwd, capture_output=True, text=True, timeout=TIME_LIMIT_S)


def python(script, *arguments, ranks=1):
    """The command that runs a script, under torchrun if there are several ranks."""
    if ranks == 1:
        return [sys.executable, script, *arguments]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, *torchrun.split(), script, *arguments]


def record(folder, command, *options, env=None):
    done = run("firstdiff", "record", "-o", folder, *options, "--", *command, env=env)
    assert done.returncode == 0, done.stderr
    return done


def report(*arguments):
    done = run("firstdiff", *arguments, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)
