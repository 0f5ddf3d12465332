import functools
from pathlib import Path

import launches
import pytest

from support import jobs


@pytest.fixture(scope="session")
def runs_of(tmp_path_factory):
    """The folder of a job's runs. Its launch is made when the first of its jobs is asked for."""

    @functools.cache
    def folder_of(launch):
        folder = tmp_path_factory.mktemp(launch.example)
        launches.run_launch(launch, folder)
        return folder

    return lambda job: folder_of(launches.LAUNCH_OF[job]) / job


@pytest.fixture(scope="session")
def other_runs(tmp_path_factory):
    """The folder of the runs that a function of other_runs.py records."""

    @functools.cache
    def folder_of(function, ranks=2):
        folder = tmp_path_factory.mktemp(function)
        command = launches.torchrun(Path(__file__).with_name("other_runs.py"), f"--nproc-per-node={ranks}")
        done = jobs.run(*command, function, folder)
        assert done.returncode == 0, done.stdout + done.stderr
        return folder

    return folder_of
