"""Reports say what share of the work they saw, and torch.profiler agrees. `pytest -s` prints the counts."""

from collections import deque
from functools import cache, partial

import pytest
import torch
import workloads

import firstdiff
from firstdiff._record import sessions
from support import DATA, jobs
from support.trace_reader import read_process

JOBS = {
    "transformer": partial(workloads.train, workloads.transformer),
    "convolution": partial(workloads.train, workloads.convolution),
    "recurrent": partial(workloads.train, workloads.recurrent),
    "embedding": partial(workloads.train, workloads.embedding),
    "llama": partial(workloads.train, workloads.llama, partial(torch.optim.AdamW, foreach=True)),
    "autocast": partial(workloads.train, partial(workloads.autocast, workloads.transformer), scaled=True),
    "checkpoint": partial(workloads.train, partial(workloads.checkpointed, use_reentrant=False)),
}
# Their schemas say that they make or change a tensor, and they touch no element.
MOVE_NO_DATA = ("empty", "new_empty", "resize_", "set_", "_unsafe_view", "unsafe_split")


@cache
def computes(name):
    """By PyTorch's own account: it has a kernel of its own, and is no view and no query."""
    space, _, base = name.partition("::")
    packet = getattr(torch.ops.aten, base, None) if space == "aten" else None
    if packet is None or base.startswith(MOVE_NO_DATA):
        return False
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    ops = [op for op in ops if torch._C._dispatch_has_kernel(op.name()) and "out" not in op._overloadname]
    is_composite = all(op._can_decompose() and not op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) for op in ops)
    is_view = any(op.is_view or torch.Tag.inplace_view in op.tags for op in ops)
    gives_tensors = any(op._schema.is_mutable or "Tensor" in str(op._schema).rpartition("->")[2] for op in ops)
    return not is_composite and not is_view and (gives_tensors or base == "_local_scalar_dense")


def count(event, recorded, is_inside, tally):
    """An event is seen if it is the trace's next op, or runs inside one."""
    # Autocast calls an op again with other arguments, and that is the same piece of work.
    is_outer_call = any(child.name == event.name for child in event.cpu_children)
    if not is_inside and recorded and event.name == recorded[0]:
        is_inside = bool(recorded.popleft())
    if computes(event.name) and not is_outer_call:
        tally["seen" if is_inside else "missed"].append(event.name)
    for child in event.cpu_children:
        count(child, recorded, is_inside, tally)


def against_the_profiler(recorded, job):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run = recorded(job)
    ops = [op for op in read_process(run).ops if op.kind in ("compute", "escape") and "::" in op.name]
    names = deque(op.name for op in ops)
    tally = {"seen": [], "missed": []}
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        if event.cpu_parent is None:
            count(event, names, False, tally)
    assert not names
    return run, len(tally["seen"]), tally["missed"]


@pytest.mark.parametrize("name", JOBS)
def test_the_trace_has_the_ops_that_the_profiler_lists(recorded, name):
    run, seen, missed = against_the_profiler(recorded, JOBS[name])
    share = seen / (seen + len(missed))
    print(f"{name}: {seen} of {seen + len(missed)} ops, missing {sorted(set(missed))}")
    assert share >= 0.99, missed
    assert firstdiff.diff(run, run).raw["coverage"]["share"] == pytest.approx(share, abs=0.01)


def test_the_comparison_with_the_profiler_notices_what_is_missed(recorded):
    def job():
        x = torch.ones(8).sin()
        with sessions.current.trace.muted():
            x.cos()

    assert against_the_profiler(recorded, job)[2] == ["aten::cos"]


def test_a_report_counts_the_ops_whose_tensors_it_could_not_read(recorded):
    def job():
        weight = torch.ones(4, 4, requires_grad=True)
        (weight * weight.detach().to_mkldnn().to_dense()).sum().backward()

    run = recorded(job)
    computing = [op for op in read_process(run).ops if op.kind not in ("view", "allocate", "mark")]
    blind = [op for op in computing if any(access.evidence == "unreadable" for access in op.accesses)]
    assert len(blind) >= 2
    seen, ops = len(computing) - len(blind), len(computing)
    expected = {"share": pytest.approx(seen / ops), "ops": ops, "seen": seen, "unseen_regions": 0, "has_kernels": False}
    assert jobs.report("races", run)["coverage"] == expected
    report = firstdiff.diff(run, run)
    assert report.raw["coverage"] == {**expected, "ops": 2 * ops, "seen": 2 * seen}
    assert f"saw {seen * 1000 // ops / 10:g}% of the work" in " ".join(str(report).split())


def test_unseen_code_makes_the_share_a_ceiling(recorded):
    def job():
        workloads.train()
        sessions.current.hook.region(sessions.current.trace.id_of("CUDA graph"), False)

    run = recorded(job)
    report = firstdiff.diff(run, run)
    coverage = report.raw["coverage"]
    assert (coverage["unseen_regions"], coverage["ops"] - coverage["seen"]) == (2, 2)
    assert "saw at most 99." in " ".join(str(report).split())
    assert any("ran unseen" in warning for warning in report.warnings)


def test_a_trace_of_the_first_release_has_a_share_too():
    coverage = jobs.report("races", DATA / "format-1")["coverage"]
    assert 0 < coverage["seen"] <= coverage["ops"]
