"""A pytest plugin for check.py: says on a pipe which test is running, and how each has ended."""

import json
import os

_pipe = os.fdopen(int(os.environ.pop("GPU_CHECK_PIPE")), "w", buffering=1)
os.set_inheritable(_pipe.fileno(), False)
_done = set(json.loads(os.environ.pop("GPU_CHECK_DONE")))
_reports = []


def _tell(*words):
    print(json.dumps(words), file=_pipe)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if item.nodeid not in _done]
    _tell("collected", [item.nodeid for item in items])


def pytest_runtest_logstart(nodeid):
    _reports.clear()
    _tell("started", nodeid)


def pytest_runtest_logreport(report):
    _reports.append(report)


def pytest_runtest_logfinish(nodeid):
    if any(report.failed for report in _reports):
        _tell("ended", nodeid, "FAILED")
    else:
        reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in _reports if report.skipped]
        _tell("ended", nodeid, f"skipped: {reasons[0]}" if reasons else "passed")
