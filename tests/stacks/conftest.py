import functools

import pytest
import stacks


@pytest.fixture(scope="session")
def rehearsed(tmp_path_factory):
    """The folder of a job's runs. Its launch is made when the first of its jobs is asked for."""

    @functools.cache
    def folder_of(launch):
        folder = tmp_path_factory.mktemp(launch.example)
        stacks.launch_rehearsal(launch, folder)
        return folder

    return lambda job: folder_of(stacks.LAUNCH_OF[job]) / job
