"""What the replica guard and the gradient sync add to a training step, on two gloo ranks.

The Llama's MLPs are tensor parallel, so each rank holds its own copy of every other parameter. One step differs from
the next by more than the guard costs, so each rival is timed inside its own steps: its hooks on the training thread,
and what gloo's threads use beyond their share of a plain step.
"""

import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from llama import Shape, Training
from timing import print_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import firstdiff
from firstdiff._guard.gradient_sync import GradientSync
from firstdiff._guard.guard import Guard

RANKS = 2
SHAPE = Shape(width=128, hidden=344, heads=4, layers=18, vocabulary=512, batch=4, tokens=128)
STEPS_TO_A_TURN = 5
SHORTEST_STEP_S = 0.2
GUARD_LIMIT = 1.02
SYNC_LIMIT = 1 / 3
PLAIN, GUARD, EACH, SYNC = RIVALS = "plain", "guard, every step", "all-reduce of each gradient", "keep_replicas_equal"


class Step(NamedTuple):
    """Seconds of CPU time, as the mean over the ranks."""

    whole: float
    in_hooks: float
    on_other_threads: float
    # Those that Python launches, which leaves out tensor parallelism's own.
    collectives: float
    size: float


class Meter:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.sizes: list[int] = []

    def time(self, holder: type, name: str) -> Any:
        hook = getattr(holder, name)

        def timed(*args: Any) -> None:
            start = time.thread_time()
            hook(*args)
            self.seconds += time.thread_time() - start

        return mock.patch.object(holder, name, timed)

    def count(self, holder: type, name: str) -> Any:
        launch = getattr(holder, name)

        def counted(group: Any, *args: Any) -> Any:
            self.sizes.append(args[name == "allgather"][0].nbytes)
            return launch(group, *args)

        return mock.patch.object(holder, name, counted)

    def measure(self, work: Callable[[], None]) -> Step:
        self.seconds, self.sizes = 0.0, []
        start, own_start = time.process_time(), time.thread_time()
        work()
        whole, own = time.process_time() - start, time.thread_time() - own_start
        figures = torch.tensor(
            [whole, self.seconds, whole - own, len(self.sizes), sum(self.sizes)], dtype=torch.float64
        )
        dist.all_reduce(figures)
        return Step(*(figures / RANKS).tolist())


class Job(Training):
    def __init__(self) -> None:
        super().__init__(SHAPE)
        self.mesh = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("dp", "tp"))
        for block in self.model.blocks:
            plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
            fully_shard(parallelize_module(block, self.mesh["tp"], plan), mesh=self.mesh["dp"])
        fully_shard(self.model, mesh=self.mesh["dp"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        parameters: list[Any] = list(self.model.parameters())
        self.copied = [parameter for parameter in parameters if parameter.device_mesh.ndim == 1]

    def reduce_each(self, *_: object) -> None:
        group = self.mesh["tp"].get_group()
        for parameter in self.copied:
            dist.all_reduce(parameter.grad.to_local().div_(RANKS), group=group)

    def _set_up(self, rival: str) -> Callable[[], None]:
        """Returns what undoes it."""
        if rival == GUARD:
            return firstdiff.ReplicaGuard(self.model, self.optimizer).close
        if rival == SYNC:
            return firstdiff.keep_replicas_equal(self.model, self.optimizer).close
        return self.optimizer.register_step_pre_hook(self.reduce_each).remove if rival == EACH else lambda: None

    @contextlib.contextmanager
    def under(self, rival: str) -> Iterator[None]:
        """After one step, in which the guard and the gradient sync work out what to do."""
        undo = self._set_up(rival)
        self.step()
        yield
        undo()

    def check_results(self) -> None:
        """With other tokens on each rank, the guard must notice the drift, and the gradient sync must prevent it."""
        with self.under(SYNC), self.under(GUARD):
            torch.manual_seed(dist.get_rank())
            self.step()
        firstdiff.ReplicaGuard(self.model, self.optimizer)
        with contextlib.suppress(firstdiff.ReplicaDriftError):
            self.step()
            raise SystemExit("the guard missed a drift")


@contextlib.contextmanager
def _metered() -> Iterator[Meter]:
    meter = Meter()
    events = ("before_backward", "after_backward", "before_step", "after_step")
    hooks = [
        (Job, "reduce_each"),
        (GradientSync, "_arrive"),
        *((kind, name) for kind in (Guard, GradientSync) for name in events),
    ]
    with contextlib.ExitStack() as stack:
        for holder, name in hooks:
            stack.enter_context(meter.time(holder, name))
        for holder in (dist.ProcessGroup, torch._C._distributed_c10d.ProcessGroupGloo):
            for name in ("allreduce", "allgather"):
                stack.enter_context(meter.count(holder, name))
        yield meter


def _measure(rank: int, store: str, rounds: int) -> tuple[int, dict[str, list[Step]]]:
    """The number of replicated parameters, and each rival's steps."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    job = Job()
    steps: dict[str, list[Step]] = defaultdict(list)
    with _metered() as meter:
        for done in range(0, rounds, STEPS_TO_A_TURN):
            for rival in RIVALS:
                with job.under(rival):
                    steps[rival] += [meter.measure(job.step) for _ in range(min(STEPS_TO_A_TURN, rounds - done))]
    job.check_results()
    dist.destroy_process_group()
    return len(job.copied), steps


def _added(steps: dict[str, list[Step]], rival: str) -> float:
    """As a share of the rest of the same step."""
    usual = statistics.median(step.on_other_threads / (step.whole - step.on_other_threads) for step in steps[PLAIN])
    costs = [
        (step, step.in_hooks + step.on_other_threads - usual * (step.whole - step.in_hooks - step.on_other_threads))
        for step in steps[rival]
    ]
    return statistics.median(cost / (step.whole - cost) for step, cost in costs)


def _row(steps: dict[str, list[Step]], rival: str) -> dict[str, str]:
    own, plain = steps[rival][-1], steps[PLAIN][-1]
    return {
        "": rival,
        "cost": f"{1 + _added(steps, rival):.3f}x",
        "in its hooks": f"{statistics.median(step.in_hooks for step in steps[rival]) * 1e3:.1f} ms",
        "collectives a step": f"{own.collectives - plain.collectives:.0f}",
        "bytes from each rank": f"{own.size - plain.size:,.0f}",
    }


def run(rounds: int) -> list[str]:
    """Prints the figures, and returns the limits that they miss."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, spawn) as ranks:
        measure = functools.partial(_measure, store=f"{folder}/store", rounds=rounds)
        (copied, steps), _ = ranks.map(measure, range(RANKS))
    step = statistics.median(step.whole for step in steps[PLAIN])
    title = f"Step of {step * 1e3:.0f} ms on each of {RANKS} ranks, with {copied} replicated parameters"
    print_table(title, [_row(steps, rival) for rival in (GUARD, EACH, SYNC)])
    guard, each, sync = (_added(steps, rival) for rival in (GUARD, EACH, SYNC))
    limits = (
        (step < SHORTEST_STEP_S, f"the step is under {SHORTEST_STEP_S} s, which the limits are not meant for"),
        (1 + guard > GUARD_LIMIT, f"the guard costs {1 + guard:.3f}x; the limit is {GUARD_LIMIT}x"),
        (sync > each * SYNC_LIMIT, f"the gradient sync adds {sync:.1%}, over a third of the all-reduces' {each:.1%}"),
    )
    return [miss for is_missed, miss in limits if is_missed]
