"""A session that lasts as long as its process: how it ends, and what becomes of it in a forked child."""

import atexit
import multiprocessing.util
import os
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from . import _session
from ._patching import Function, replace
from ._problems import report_problem
from ._report import Error
from ._session import Plan, Session

# In a forked child, until it shows that it trains and is no loader's worker.
_dormant: Plan | None = None


def _close(finished: bool) -> None:
    if _session.current is not None:
        _session.current.close(finished)


def _close_at_exit() -> None:
    _close(finished=getattr(sys, "last_value", None) is None)


def _watch_child(run: Function) -> Function:
    """multiprocessing catches a child's exception, and ends a forked one without running atexit."""

    def running(*args: Any, **kwargs: Any) -> Any:
        status = run(*args, **kwargs)
        _close(finished=not status)
        return status

    return running


def _close_running_child() -> None:
    """The same for a child that was already running when it imported torch."""
    error = sys.exc_info()[1]
    _close(finished=error is None or (isinstance(error, SystemExit) and not error.code))


def _after_fork() -> None:
    global _dormant
    if _session.current is not None:
        _dormant = _session.current.plan
    _session.forget()


def wake() -> Session | None:
    global _dormant
    if _dormant is None:
        return None
    plan, _dormant = _dormant, None
    try:
        return Session(plan, joins_late=True)
    except Error as error:
        report_problem(plan.folder, f"a forked process is not recorded: {error}")
        return None


def retire() -> None:
    """This process is a loader's worker. Its batches are recorded where they arrive."""
    global _dormant
    _dormant = None
    if _session.current is not None:
        _session.current.discard()


def watch_process() -> None:
    atexit.register(_close_at_exit)
    os.register_at_fork(after_in_child=_after_fork)
    replace(_watch_child, "_bootstrap", BaseProcess)
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_running_child, exitpriority=0)
