"""PyTorch's NCCL backend, with one rank: each way to wait, and the races of a wait that is left out."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from devices import WIDTH, line_of, needs_gpu, numbers, one_rank
from torch import nn
from torch.distributed.distributed_c10d import _coalescing_manager

import firstdiff
from support import jobs
from support.trace_reader import read_process

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:.*deprecated")]


@pytest.fixture(scope="module", autouse=True)
def group(tmp_path_factory):
    with one_rank("nccl", tmp_path_factory.mktemp("nccl")):
        yield


def exchange(x, received):
    return dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 0), dist.P2POp(dist.irecv, received, 0)])


def gather(x, received):
    return dist.all_gather_into_tensor(received, x, async_op=True)


def batch(x, received):
    for work in exchange(x, received):
        work.wait()


def coalesced(x, received):
    with _coalescing_manager(device=x.device, async_ops=True) as manager:
        gather(x, received)
    manager.wait()


def coalesced_and_blocking(x, received):
    with _coalescing_manager(device=x.device):
        dist.all_gather_into_tensor(received, x)


def coalesced_without_device(x, received):
    with _coalescing_manager(async_ops=True) as manager:
        gather(x, received)
    manager.wait()


def blocked_stream(x, received):
    if not hasattr(dist.Work, "block_current_stream"):
        pytest.skip("this PyTorch has no block_current_stream")
    gather(x, received).block_current_stream()


def synchronized(x, received):
    gather(x, received).synchronize()


def future(x, received):
    gather(x, received).get_future().wait()


def host_waits_on_another_stream(x, received):
    work = gather(x, received)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait(timedelta(minutes=1))


def job(communicate, changes_input=True):
    x, received = nn.Identity()(numbers()), numbers(100)
    communicate(x, received)
    received.clone()
    if changes_input:
        x.neg_()
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    "communicate",
    [
        batch,
        coalesced,
        coalesced_and_blocking,
        coalesced_without_device,
        blocked_stream,
        synchronized,
        future,
        host_waits_on_another_stream,
    ],
)
def test_a_wait_gives_the_result_and_no_race(recorded, communicate):
    run = recorded(job, communicate)
    (result,) = [write for op in read_process(run).find(kind="wait") for write in op.writes]
    assert result.digest == firstdiff.fingerprint(torch.arange(float(WIDTH))).digest
    assert jobs.report("races", run)["findings"] == []


def future_is_done(x, received):
    assert gather(x, received).get_future().done()


@pytest.mark.parametrize("communicate", [exchange, gather, future_is_done])
def test_a_use_without_a_wait_is_a_race(recorded, communicate):
    findings = jobs.report("races", recorded(job, communicate, changes_input=False))["findings"]
    assert ["received.clone()" in line_of(finding["b"] or finding["a"]) for finding in findings] == [True]


def test_starting_a_recording_launches_no_collective(recorded):
    """It would go to the current GPU, which is the same for all ranks until the job calls set_device."""
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    before = backend._get_sequence_number_for_group()
    recorded(numbers)
    assert backend._get_sequence_number_for_group() == before


class TwoBuffers:
    """The gradient buckets of DeepSpeed's ZeRO with `overlap_comm`: one is reduced while the other is filled."""

    def __init__(self, waits_both_ways):
        self.waits_both_ways = waits_both_ways
        self.buffers = [torch.zeros(WIDTH * WIDTH, device="cuda") for _ in range(2)]
        self.reduction = torch.cuda.Stream()

    def reduce(self, parameter):
        self.buffers.reverse()
        bucket = self.buffers[0].view_as(parameter)
        bucket.copy_(parameter.grad)
        self.reduction.wait_stream(torch.cuda.current_stream())
        if self.waits_both_ways:
            torch.cuda.current_stream().wait_stream(self.reduction)
        with torch.cuda.stream(self.reduction):
            dist.all_reduce(bucket.div_(dist.get_world_size()))
            parameter.grad.copy_(bucket)


def overlap_communication(waits_both_ways):
    buckets = TwoBuffers(waits_both_ways)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))).cuda()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(buckets.reduce)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.randn(8, WIDTH, device="cuda")).square().mean().backward()
        torch.cuda.current_stream().wait_stream(buckets.reduction)
        optimizer.step()
        optimizer.zero_grad()


def test_the_race_of_overlap_comm_is_named_from_one_run(recorded):
    (finding,) = jobs.report("races", recorded(overlap_communication, False))["findings"]
    assert "bucket.copy_(parameter.grad)" in line_of(finding["b"] or finding["a"])
    assert jobs.report("races", recorded(overlap_communication, True))["findings"] == []
