"""Fixtures for all tests. `make test` puts the built `firstdiff` on PATH and its package on PYTHONPATH."""

import itertools

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of one folder share their recordings, so pytest-xdist must keep them in one process."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture
def recorded(tmp_path):
    """Calls a function under `firstdiff.record` in this process, and returns the run's folder."""
    import firstdiff
    from support.threads import one_thread

    numbers = itertools.count()

    def record(job, *args, **kwargs):
        run = tmp_path / f"run-{next(numbers)}"
        with firstdiff.record(run):
            job(*args, **kwargs)
        return run

    with one_thread():
        yield record
