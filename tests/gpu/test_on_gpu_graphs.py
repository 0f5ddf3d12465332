"""CUDA graphs, by hand and from Inductor. On the doubles a replay repeats its copies, and kernels do nothing."""

import ctypes
from pathlib import Path

import pytest
import toolkit
import torch
from devices import IS_DOUBLE, WIDTH, computes, line_of, needs_gpu, numbers
from torch import nn
from torch.nn import functional

import firstdiff
from firstdiff._record import build
from support import ROOT, jobs
from support.trace_reader import read_process

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
REPLAY = "CUDAGraph::replay"


def digest_of(first):
    return firstdiff.fingerprint(torch.arange(WIDTH) + float(first)).digest


def capturing_in_cuda(_):
    graph = torch.cuda.CUDAGraph()
    return graph, torch.cuda.graph(graph)


def add_accelerator_backend(folder):
    source, library, home = ROOT / "tests/gpu/accelerator_graph.cpp", folder / "graph.so", Path(torch.__file__).parent
    flags = [*build.compile_flags(source), "-O0", *toolkit.include_flags(), f"-L{home}/lib"]
    done = jobs.run(*build.find_compiler(), "-shared", *flags, source, "-ltorch_cuda", "-ltorch_cpu", "-o", library)
    assert done.returncode == 0, done.stderr
    ctypes.CDLL(library)


def capturing_in_accelerator(folder):
    try:
        graph = torch.accelerator.Graph()
    except (AttributeError, RuntimeError) as error:
        if isinstance(error, AttributeError) or not IS_DOUBLE:
            pytest.skip("this PyTorch has no torch.accelerator.Graph for CUDA")
        add_accelerator_backend(folder)
        graph = torch.accelerator.Graph()
    return graph, graph


@pytest.mark.parametrize("capturing", [capturing_in_cuda, capturing_in_accelerator])
def test_a_replay_is_an_op_on_what_the_graph_takes_and_leaves(recorded, capturing, tmp_path):
    def job():
        x, (graph, capture) = nn.Identity()(numbers()), capturing(tmp_path)
        with torch.cuda.stream(torch.cuda.Stream()), capture:
            functional.dropout(x, 0.5)
            y = x.clone().clone()
        for first in (1, 2):
            x.copy_(numbers(first))
            graph.replay()
        y.sum()

    run = recorded(job)
    process = read_process(run)
    assert not process.find("aten::clone") and process.fate == "finished"
    replays = process.find(REPLAY)
    assert [[read.digest for read in op.reads] for op in replays] == [[digest_of(1)], [digest_of(2)]]
    assert [op.writes[0].digest for op in replays] == [digest_of(1), digest_of(2)]
    assert replays[0].draw.before != replays[0].draw.after == replays[1].draw.before
    assert not any(summary["unreadable"] for summary in process.summaries.values())
    assert jobs.report("races", run)["findings"] == []


def copy_in_a_graph(bad_input=None, bad_graph=None, scale=2.0):
    x, hidden, graph = nn.Identity()(numbers()), numbers(), torch.cuda.CUDAGraph()
    # The graph reads this memory through a tensor that is gone by its first replay.
    alias = torch.from_dlpack(hidden)
    with torch.cuda.graph(graph):
        outputs = x.clone(), alias.clone(), x * scale
    del alias
    for step in range(3):
        x.copy_(torch.tensor([float(step == bad_input)] * WIDTH))
        hidden.copy_(numbers(step == bad_graph))
        graph.replay()
        firstdiff.watch("taken", outputs[0])
        firstdiff.watch("born", outputs[1])
        firstdiff.step()


@pytest.mark.parametrize(
    ("fault", "cause", "step", "line"),
    [
        ({"bad_graph": 1}, "operator", 1, "graph.replay()"),
        ({"bad_input": 2}, "input", 2, "torch.tensor("),
        ({"bad_graph": 0, "scale": 3.0}, "argument", 0, "graph.replay()"),
    ],
)
def test_a_difference_is_placed_at_the_graph_or_followed_through_it(recorded, fault, cause, step, line):
    report = jobs.report("diff", recorded(copy_in_a_graph), recorded(copy_in_a_graph, **fault))
    (finding,) = report["findings"]
    assert (finding["cause"], finding["step"]) == (cause, step)
    assert line in line_of(finding["b"])
    assert not any("unseen" in warning for warning in report["warnings"])


def train_in_a_graph(holds_optimizers=True, bad_step=None):
    """One warm-up step, and three replays."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh(), nn.Linear(WIDTH, WIDTH, bias=False)).cuda()
    parts = (model[0], model[2]) if holds_optimizers else (model,)
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in parts]
    x, graph, side = torch.randn(8, WIDTH).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def forward_and_backward():
        loss = model(x).square().mean()
        loss.backward()
        return loss

    def update():
        for optimizer in optimizers:
            optimizer.step()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward_and_backward()
        update()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph):
        loss = forward_and_backward()
        if holds_optimizers:
            update()
    for step in range(1, 4):
        x.copy_(torch.randn(8, WIDTH) * (2 if step == bad_step else 1))
        graph.replay()
        if not holds_optimizers:
            update()
        elif step == 2:
            firstdiff.step()  # it ends no second step
    return loss.item(), [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.parametrize("holds_optimizers", [True, False])
@pytest.mark.parametrize(("level", "first"), [("full", 0), ("light", 0), ("full", 2)])
def test_each_replay_of_an_update_is_a_step(tmp_path, holds_optimizers, level, first):
    with firstdiff.record(tmp_path, level=level, steps=f"{first}:"):
        train_in_a_graph(holds_optimizers)
    process, steps = read_process(tmp_path), list(range(first, 4))
    assert [op.step for op in process.find(role="loss")] == steps
    assert [op.step for op in process.find(role="gradient")] == sorted(steps * 2)
    assert [op.step for op in process.find(role="parameter", phase="optimizer")] == sorted(steps * 2)
    assert [op.step for op in process.find(REPLAY)] == [step for step in steps if step and level == "full"]


@computes
def test_training_in_a_graph_is_unchanged_and_its_fault_is_found(recorded):
    results = [train_in_a_graph()]
    runs = [recorded(lambda: results.append(train_in_a_graph())) for _ in range(2)]
    assert results[0][0] == results[1][0] and all(map(torch.equal, results[0][1], results[1][1]))
    assert jobs.report("diff", *runs)["verdict"] == "identical"
    (finding,) = jobs.report("diff", runs[0], recorded(train_in_a_graph, bad_step=2))["findings"]
    assert (finding["cause"], finding["step"], finding["a"]["op"]) == ("argument", 2, "aten::mul")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = self.project(x)
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True).tanh()


def train_compiled(mode, bad_step=None):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = Attention().bfloat16().cuda()
    compiled, optimizer = torch.compile(model, mode=mode), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        batch = torch.randn(2, 2, 16, WIDTH) * (2 if step == bad_step else 1)
        compiled(batch.bfloat16().cuda()).float().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def inductor():
    pytest.importorskip("triton")
    from torch._inductor import config
    from torch.nn.attention import SDPBackend, sdpa_kernel

    settings = {"triton.autotune_pointwise": False, "compile_threads": 1}
    with config.patch(settings), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        yield


MODES = {None: "inductor::triton_poi_fused", "reduce-overhead": "inductor::graph"}


@pytest.mark.parametrize("mode", MODES)
def test_inductor_is_recorded_in_every_step_with_its_tuning(recorded, inductor, mode):
    run = recorded(train_compiled, mode)
    process = read_process(run)
    assert process.fate == "finished"
    assert {op.step for op in process.find(kind="compute") if op.name.startswith(MODES[mode])} == {0, 1, 2, 3}
    assert [op.step for op in process.find(role="gradient")] == [0, 1, 2, 3]
    assert not any(summary["unreadable"] for summary in process.summaries.values())
    choices = [value for key, value in process.facts.items() if key.startswith(f"tuning.{MODES[mode]}")]
    assert choices and all("XBLOCK=" in choice and "num_warps=" in choice for choice in choices)
    assert jobs.report("races", run)["findings"] == []


@computes
@pytest.mark.parametrize("mode", MODES)
def test_inductor_repeats_itself_and_a_fault_is_followed_through_it(recorded, inductor, mode):
    good, again, bad = (recorded(train_compiled, mode, bad_step) for bad_step in (None, None, 3))
    assert jobs.report("diff", good, again)["verdict"] == "identical"
    (finding,) = jobs.report("diff", good, bad)["findings"]
    assert (finding["cause"], finding["step"], finding["a"]["op"]) == ("argument", 3, "aten::mul")
