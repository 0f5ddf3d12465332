import functools

import launches
import pytest


@pytest.fixture(scope="session")
def runs_of(tmp_path_factory):
    """The folder of a job's runs. Its launch is made when the first of its jobs is asked for."""

    @functools.cache
    def folder_of(launch):
        folder = tmp_path_factory.mktemp(launch.example)
        launches.run_launch(launch, folder)
        return folder

    return lambda job: folder_of(launches.LAUNCH_OF[job]) / job
