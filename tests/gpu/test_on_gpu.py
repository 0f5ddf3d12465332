"""Real PyTorch on a GPU. Those that need no computed values also run on the test doubles: see test_on_double.py."""

import pytest
import torch
import torch.distributed as dist
from devices import WIDTH, computes, line_of, needs_gpu, one_rank
from torch import nn
from torch.utils.checkpoint import checkpoint

import firstdiff
from firstdiff._fingerprint import digests
from support import ROOT, jobs
from support.trace_reader import DTYPES, read_process

pytestmark = needs_gpu
EXAMPLE = ROOT / "examples" / "stream_race.py"
SECOND = 2_000_000_000  # cycles, or a little more


def on_gpu(tensor):
    return tensor.view(torch.uint8).cuda().view(tensor.dtype)


def views_of(flat):
    matrix = flat[: 96 * 200].view(96, 200)
    heads = flat[: 4 * 6 * 5 * 32].view(4, 6, 5, 32).transpose(1, 2)
    return [flat, flat[1:], flat[:1], flat[:0], flat[::3], matrix.t(), matrix[3:, 5:77], heads, flat[:7].expand(33, 7)]


@pytest.mark.parametrize("name", DTYPES[1:])
def test_digests_equal_the_cpus(name):
    dtype = getattr(torch, name)
    seeded = torch.Generator().manual_seed(0)
    flat = (torch.randint(256, (50_003 * dtype.itemsize,), dtype=torch.uint8, generator=seeded) & 0xBF | 1).view(dtype)
    on_host, on_device = views_of(flat), views_of(on_gpu(flat))
    for expected, found in zip(map(firstdiff.fingerprint, on_host), map(firstdiff.fingerprint, on_device), strict=True):
        assert (found, found.max_abs, found.exact_bytes) == (expected, expected.max_abs, expected.exact_bytes)
        assert found.norm == pytest.approx(expected.norm, rel=1e-4)
        assert found.sketch == pytest.approx(expected.sketch, abs=1e-4 * expected.norm)
    assert digests(on_device) == digests(on_host)


@computes
def test_large_tensors():
    large = torch.randn(8200, 8200, device="cuda", dtype=torch.bfloat16)
    copy = large.cpu()
    assert digests([large, large.t(), large[1:, 1:]]) == digests([copy, copy.t(), copy[1:, 1:]])
    # More runs than 32 bits can count, against its halves, which have fewer.
    shape = (2**16 + 2, 2**20)
    huge = large.view(-1)[: shape[1]].expand(shape)
    halves = [
        firstdiff.fingerprint(half, global_shape=shape, global_offset=(number * len(half), 0)).digest
        for number, half in enumerate(huge.chunk(2))
    ]
    assert firstdiff.fingerprint(huge).digest == sum(halves) % 2**64


class Branches(nn.Module):
    """Its second branch runs on another stream, and so does that branch's backward pass."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.dropout = nn.Dropout(0.1)
        self.stream = torch.cuda.Stream()

    def forward(self, x):
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            right = self.right(x).tanh()
        left = checkpoint(self.left, x, use_reentrant=False)
        torch.cuda.current_stream().wait_stream(self.stream)
        right.record_stream(torch.cuda.current_stream())
        return self.dropout(left * right)


def train(wrap=lambda model: model):
    """With prefetching, mixed precision, and a loss that is logged without a wait. Returns the weights."""
    torch.manual_seed(0)
    model = wrap(Branches().cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    loading = torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(loading):
            batch = torch.randn(8, WIDTH).pin_memory().to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(loading)
        batch.record_stream(torch.cuda.current_stream())
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch).float().square().mean()
        logged, copied = loss.detach().to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        while not copied.query():
            pass
        logged.item()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def test_an_ordinary_job_is_recorded_whole_and_has_no_race(recorded):
    run = recorded(train)
    process = read_process(run)
    assert not any(summary["unreadable"] for summary in process.summaries.values())
    assert len(process.find(role="gradient")) == len(process.find(role="parameter", phase="optimizer")) == 6
    backward = process.find("aten::mm", phase="backward", node="MmBackward0", module="right", step=1)
    assert backward and all(op.stream == process.linked(op).stream and op.forward_stack for op in backward)
    assert len({op.stream for op in process.find(kind="compute")} - {0}) == 3
    draws = [op.draw for op in process.find("aten::native_dropout")]
    assert [draw.seed for draw in draws] == [0, 0, 0] and draws[0].after == draws[1].before != draws[0].before
    copies = [op for op in process.find("aten::_to_copy") if op.reads[0].device != op.writes[0].device]
    assert copies and all(op.reads[0].content == op.writes[0].content for op in copies)
    assert jobs.report("races", run)["findings"] == []


def test_the_light_level_fingerprints_training_state(tmp_path):
    with firstdiff.record(tmp_path, level="light"):
        weights = train()
    process = read_process(tmp_path)
    assert not process.find(kind="compute")
    assert not any(summary["unreadable"] for summary in process.summaries.values())
    assert len(process.find(role="gradient")) == 6
    last = process.find(role="parameter", phase="optimizer")[-2:]
    assert [op.reads[0].digest for op in last] == digests(weights)


@computes
def test_recording_changes_no_result_and_repeats(recorded):
    results = [train()]
    runs = [recorded(lambda: results.append(train())) for _ in range(2)]
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*results, strict=True))
    assert jobs.report("diff", *runs)["verdict"] == "identical"


@computes
def test_the_host_never_waits(recorded):
    def job():
        x = torch.ones(WIDTH, device="cuda")
        x.add_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(SECOND)
        for _ in range(20):
            x.add_(1)
            firstdiff.step()
        assert not torch.cuda.current_stream().query()

    last = read_process(recorded(job)).find("aten::add_")[-1]
    assert last.writes[0].digest == firstdiff.fingerprint(torch.full((WIDTH,), 22.0)).digest


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_collectives(recorded, tmp_path, backend):
    def job():
        train(nn.parallel.DistributedDataParallel)
        x = torch.arange(WIDTH, dtype=torch.float32).cuda()
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        x.clone()

    with one_rank(backend, tmp_path):
        run = recorded(job)
    process = read_process(run)
    expected = firstdiff.fingerprint(torch.arange(WIDTH, dtype=torch.float32)).digest
    assert [op.writes[0].digest for op in process.find(kind="wait")[-2:]] == [expected, expected]
    # DDP copies its buckets back on autograd's thread, after the last backward function.
    assert process.find("aten::copy_", phase="backward", node="", step=1)
    assert jobs.report("races", run)["findings"] == []


def test_fsdp_with_its_streams_and_freed_storages_has_no_race(recorded, monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def job():
        # So that it waits as a real backend's work does.
        monkeypatch.setattr(torch._C._distributed_c10d.FakeWork, "wait", dist.Work.wait)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))).cuda()
        for module in (*model, model):
            fully_shard(module)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.randn(8, WIDTH, device="cuda")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        run = recorded(job)
    finally:
        dist.destroy_process_group()
    assert len({op.stream for op in read_process(run).find(kind="launch")}) > 1
    assert jobs.report("races", run)["findings"] == []


def reuse_without_record_stream():
    side = torch.cuda.Stream()
    torch.cuda.empty_cache()
    x = torch.ones(3 << 20, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg_()
    del x
    torch.zeros(3 << 20, device="cuda")


def read_a_copy_too_soon():
    torch.ones(WIDTH, device="cuda").to("cpu", non_blocking=True).sum()


@pytest.mark.parametrize(
    ("job", "words"),
    [(reuse_without_record_stream, "memory that was freed"), (read_a_copy_too_soon, "aten::sum on the host reads")],
)
def test_races(recorded, job, words):
    (finding,) = jobs.report("races", recorded(lambda: (nn.Identity()(torch.ones(1)), job())))["findings"]
    assert words in finding["summary"]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    jobs.record(folder / "racy", jobs.python(EXAMPLE))
    jobs.record(folder / "fixed", jobs.python(EXAMPLE, "--fixed"))
    return folder


def check_example(report):
    (finding,) = report["findings"]
    assert finding["cause"] == "race"
    assert "bucket.copy_(parameter.grad)" in line_of(finding["b"] or finding["a"])


def test_the_example_has_a_race_and_its_twin_has_none(example):
    check_example(jobs.report("races", example / "racy"))
    assert jobs.report("races", example / "fixed")["verdict"] == "identical"


@computes
def test_the_example_differs_from_its_twin_by_that_race(example):
    report = jobs.report("diff", example / "fixed", example / "racy")
    if report["verdict"] == "identical":
        assert any("has a race" in warning for warning in report["warnings"])
    else:
        check_example(report)


@computes
def test_a_nondeterministic_kernel_is_named(recorded):
    def job():
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(1 << 20, device="cuda"))
        index = torch.randint(WIDTH, weight.shape, device="cuda")
        torch.zeros(WIDTH, device="cuda").index_add_(0, index, weight).square().sum().backward()
        torch.optim.SGD([weight], lr=1e-3).step()

    finding = jobs.report("diff", recorded(job), recorded(job))["findings"][0]
    assert (finding["cause"], finding["a"]["op"]) == ("operator", "aten::index_add_")
