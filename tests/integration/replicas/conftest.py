from pathlib import Path

import pytest

from support import jobs


def record_jobs(tmp_path_factory, script, ranks):
    folder = tmp_path_factory.mktemp("replicas")
    done = jobs.run(*jobs.python(Path(__file__).with_name(script), folder, ranks=ranks))
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    return record_jobs(tmp_path_factory, "two_ranks.py", 2)


@pytest.fixture(scope="session")
def four(tmp_path_factory):
    return record_jobs(tmp_path_factory, "four_ranks.py", 4)
