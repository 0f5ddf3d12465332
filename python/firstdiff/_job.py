"""What ties this process to the other ranks of its job, on whichever machines they run."""

import contextlib
import os
import weakref
from typing import Any

import torch.distributed as dist

from ._trace import Trace

# The traces that have their token. A process may make several recordings with one process group.
_met: weakref.WeakSet[Trace] = weakref.WeakSet()
_meetings = 0
_inherited_group: weakref.ref[Any] | None = None


def make_folder(folder: str) -> None:
    """`firstdiff record -- srun ...` made the run on its own node, and other nodes may have other disks."""
    if os.environ.get("FIRSTDIFF_LAUNCH"):
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)


def note_task(trace: Trace) -> None:
    """A Slurm task is taken for a rank until something better is known, in case it dies before it joins a group."""
    task, tasks = (os.environ.get(name, "") for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    if task.isdecimal() and tasks.isdecimal() and int(tasks) > 1 and "RANK" not in os.environ:
        trace.fact("process.rank", task)
        trace.fact("process.world_size", tasks)


def note_meeting(trace: Trace) -> None:
    """The first rank to reach the group's store leaves a token there for all. Neither call waits for another rank."""
    global _meetings
    is_inherited = _inherited_group is not None and _inherited_group() is dist.group.WORLD
    if trace in _met or is_inherited or dist.get_world_size() == 1:
        return
    _met.add(trace)
    _meetings += 1
    # Without a token, files are still tied by their launches.
    with contextlib.suppress(Exception):
        store = dist.distributed_c10d._get_default_store()
        token = store.compare_set(f"firstdiff/{_meetings}/token", "", os.urandom(8).hex())
        arrival = store.add(f"firstdiff/{_meetings}/arrivals", 1)
        trace.fact("process.meeting", token.decode())
        trace.fact("process.arrival", arrival)


def _after_fork() -> None:
    """A child shares its parent's connection to the store, and would garble it."""
    global _inherited_group, _meetings
    _meetings = 0
    if dist.is_available() and dist.is_initialized():
        _inherited_group = weakref.ref(dist.group.WORLD)


os.register_at_fork(after_in_child=_after_fork)
