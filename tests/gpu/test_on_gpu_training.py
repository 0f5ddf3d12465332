"""What training on a GPU brings with it: fused attention, pinned loaders, a scaler, more generators and more flags."""

import functools
import sys

import pytest
import torch
from devices import WIDTH, computes, line_of, needs_gpu, numbers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import firstdiff
from support import ROOT, jobs
from support.trace_reader import read_process

pytestmark = needs_gpu
ATTENTION_JOB = jobs.python(ROOT / "tests" / "gpu" / "attention_job.py")


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    run = tmp_path_factory.mktemp("attention") / "run"
    return run, jobs.record(run, ATTENTION_JOB, "--deterministic")


def test_deterministic_takes_the_deterministic_attention_kernels(attention):
    _, done = attention
    assert done.stdout.splitlines() == ["FLASH_ATTENTION", "FLASH_ATTENTION", "warns only: True"]
    assert "defaults to a non-deterministic algorithm" not in done.stderr


def test_attention_reads_only_the_generator_state_that_it_uses(attention):
    def states(kernel):
        calls = read_process(attention[0]).find(f"aten::_scaled_dot_product_{kernel}_attention_backward")
        return [[read.slot for read in op.reads if "philox" in read.slot] for op in calls]

    assert states("flash") == [[], ["philox_seed"]]
    assert states("efficient") == [[], ["philox_seed", "philox_offset"]]


@computes
def test_attention_repeats_itself_under_deterministic(attention, tmp_path):
    jobs.record(tmp_path / "again", ATTENTION_JOB, "--deterministic")
    assert jobs.report("diff", attention[0], tmp_path / "again")["verdict"] == "identical"


class Rows(torch.utils.data.Dataset):
    def __init__(self, bad_row):
        self.bad_row = bad_row

    def __len__(self):
        return 28

    def __getitem__(self, row):
        return {"x": torch.full((4,), float(row + (row == self.bad_row))), "y": torch.ones(1)}


def train_from_loader(bad_row=None, pins=True):
    """On the host, where the doubles compute too."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for batch in DataLoader(Rows(bad_row), batch_size=4, num_workers=2, pin_memory=pins):
        assert batch["x"].is_pinned() == pins
        functional.mse_loss(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_pinned_batch_enters_in_the_step_that_takes_it(recorded):
    good = recorded(train_from_loader)
    assert {op.thread for op in read_process(good).find()} == {0}
    (finding,) = jobs.report("diff", good, recorded(train_from_loader, bad_row=21))["findings"]
    assert (finding["cause"], finding["step"], finding["phase"]) == ("input", 5, "data")
    assert "DataLoader(" in line_of(finding["b"])
    assert jobs.report("diff", good, recorded(train_from_loader, pins=False))["verdict"] == "identical"


def train_with_scaler(overflow_at=None):
    torch.manual_seed(0)
    model = nn.Linear(WIDTH, WIDTH, bias=False).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=4.0)
    for step in range(4):
        batch = torch.randn(8, WIDTH) * (1e6 if step == overflow_at else 1)
        with torch.autocast("cuda", torch.float16):
            loss = model(batch.cuda()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def test_a_scaler_ends_each_step_and_has_no_race(recorded):
    run = recorded(train_with_scaler)
    assert [op.step for op in read_process(run).find(role="gradient")] == [0, 1, 2, 3]
    assert jobs.report("races", run)["findings"] == []


@computes
def test_an_overflow_is_a_skipped_step_and_is_traced_to_its_cause(recorded):
    bad = recorded(train_with_scaler, overflow_at=2)
    assert read_process(bad).facts["record.skipped"] == "2"
    finding = jobs.report("diff", recorded(train_with_scaler), bad)["findings"][0]
    assert (finding["cause"], finding["step"], finding["a"]["op"]) == ("argument", 2, "aten::mul")


def _set_cuda_rng_state(state):
    """As Megatron's tracker does it."""
    torch.cuda._lazy_call(lambda: torch.cuda.default_generators[0].set_state(state))


def seed_again(_):
    torch.cuda.manual_seed(0)


def restore(state):
    torch.cuda.set_rng_state(state)


def restore_as_a_tracker(state):
    _set_cuda_rng_state(state)


def draw(upset=None):
    torch.manual_seed(0)
    state, out = torch.cuda.get_rng_state(), nn.Identity()(numbers())
    for step in range(3):
        if upset and step == 2:
            upset(state)
        # The doubles draw nothing, so the numbers that are there stand for the draw's.
        out.copy_(numbers(torch.cuda.default_generators[0].get_offset()))
        firstdiff.watch("drawn", out.uniform_())
        firstdiff.step()


@pytest.mark.parametrize(
    ("upset", "call"),
    [
        (seed_again, "torch.cuda.manual_seed("),
        (restore, "torch.cuda.set_rng_state("),
        (restore_as_a_tracker, "_lazy_call"),
    ],
)
def test_the_line_that_sets_a_gpus_generator_is_named(recorded, upset, call):
    (finding,) = jobs.report("diff", recorded(draw), recorded(draw, upset))["findings"]
    assert (finding["cause"], finding["step"]) == ("random", 2)
    assert any(call in line_of(related["place"]) for related in finding["related"]), finding


def test_a_seed_that_waits_for_cuda_keeps_its_line(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import torch\ntorch.cuda.manual_seed(7)\ntorch.nn.Identity()(torch.rand(4, device='cuda'))\n")
    jobs.record(tmp_path / "run", jobs.python(script))
    process = read_process(tmp_path / "run")
    reseed = process.one("torch.cuda.manual_seed")
    assert reseed.draw.after == process.one("aten::rand").draw.before
    assert [frame.line for frame in reseed.stack if frame.file == str(script)] == [2]


def test_other_flags_and_library_versions_are_told(recorded, request):
    def job():
        nn.Identity()(numbers())
        firstdiff.step()

    first = recorded(job)
    allow = functools.partial(setattr, torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction")
    request.addfinalizer(lambda: allow(True))
    allow(False)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        report = jobs.report("diff", first, recorded(job))
    differing = {entry["key"] for entry in report["other_differences"]}
    assert differing >= {"setting.bf16_reduced_precision_reduction", "setting.efficient_attention"}
    facts = read_process(first).facts
    assert all(facts[f"cuda.{name}_version"] for name in ("driver", "cublas", "cudnn", "nccl"))


LATE_START = """
import torch
model = torch.nn.Linear(8, 8, bias=False).cuda()
model(torch.ones(2, 8).cuda())
print(open("/proc/self/maps").read().count("libnvrtc-builtins") > 0)
"""


def test_the_gpu_is_made_ready_before_the_steps_that_were_asked_for(tmp_path):
    """NVRTC's second library shows that the kernel has been compiled."""
    done = jobs.run_firstdiff("record", "-o", tmp_path / "run", "--steps", "5:", "--", sys.executable, "-c", LATE_START)
    assert done.stdout == "True\n", done.stderr
