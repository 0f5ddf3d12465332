"""A session that lasts as long as its process: how it ends, and what becomes of it in a forked child."""

import atexit
import multiprocessing.util
import os
import sys

from . import _session
from ._problems import report_problem
from ._report import Error
from ._session import Plan, Session

# In a forked child, until it shows that it trains and is no loader's worker.
_dormant: Plan | None = None


def _close_at_exit() -> None:
    if _session.current is not None:
        _session.current.close(finished=getattr(sys, "last_value", None) is None)


def _after_fork() -> None:
    global _dormant
    if _session.current is not None:
        _dormant = _session.current.plan
    _session.current = _session.listening = None


def wake() -> Session | None:
    global _dormant
    if _dormant is None:
        return None
    plan, _dormant = _dormant, None
    # multiprocessing ends a forked child without running atexit.
    multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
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


atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_after_fork)
