"""Where the trace says that an op belongs: step, phase, module, stack and forward op; and the marks of state."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from workloads import mlp, train

import firstdiff
from support.audit import content_of, unlinked
from support.trace_reader import hash_bytes, read_process


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.pow(3)

    @staticmethod
    def backward(context, gradient):
        return gradient * 3 * context.saved_tensors[0].square()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 5), nn.BatchNorm1d(5)

    def forward(self, x):
        return Cube.apply(self.norm(self.linear(x)).tanh())


class Net(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList([Block(), Block()]), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x


def fit(model, steps=2):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)
    for batch in DataLoader(torch.randn(4 * steps, 5), batch_size=4, shuffle=True):
        optimizer.zero_grad()
        loss = model(batch.requires_grad_()).sum()
        loss.backward()
        optimizer.step()
        loss.item()
    return optimizer


def test_steps_and_phases(recorded):
    process = read_process(recorded(lambda: fit(Net())))

    def places(name):
        return sorted({(op.step, op.phase) for op in process.find(f"aten::{name}")})

    assert places("uniform_") == [(0, "setup")]
    assert places("stack") == [(0, "data"), (1, "data")]
    assert places("tanh") == [(0, "forward"), (1, "forward")]
    assert places("tanh_backward") == [(0, "backward"), (1, "backward")]
    assert places("addcdiv_") == [(0, "optimizer"), (1, "optimizer")]
    assert {(1, "other"), (2, "other")} < set(places("_local_scalar_dense"))
    assert {op.loader for op in process.find(phase="data")} == {1}
    assert [summary["ending"] for summary in process.summaries.values()] == [1, 1, 2]


def test_modules_and_stacks(recorded):
    run = recorded(lambda: fit(Net(), steps=1))
    process = read_process(run)
    assert [(op.module, op.module_class) for op in process.find("aten::addmm")] == [
        ("blocks.0.linear", "Linear"),
        ("blocks.1.linear", "Linear"),
    ]
    first, second = process.find("aten::tanh")
    assert (first.module, second.module, first.module_class) == ("blocks.0", "blocks.1", "Block")
    assert first.module_call < second.module_call
    assert first.stack[0] == (__file__, "forward", inspect.getsourcelines(Block.forward)[1] + 1)
    own_frames = [frame.function for frame in first.stack if frame.file == __file__]
    assert own_frames[:4] == ["forward", "<lambda>", "forward", "fit"]
    assert not any(Path(frame.file).parent.name == "firstdiff" for frame in first.stack)
    source = Path(__file__).read_bytes()
    assert process.facts[f"source.{__file__}"] == f"{hash_bytes(source):016x}"
    assert (run / "sources" / f"{hash_bytes(source):016x}").read_bytes() == source


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
def test_a_backward_op_names_its_forward_op(recorded, reentrant):
    model = Net() if reentrant is None else Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    process = read_process(recorded(fit, model))
    assert unlinked(process) == []
    for name, node, forward_name in (("tanh_backward", "TanhBackward0", "tanh"), ("mul", "CubeBackward", "pow")):
        ops = process.find(f"aten::{name}", node=node, step=1)
        assert (ops[0].module, ops[-1].module) == ("blocks.1", "blocks.0")
        for op in ops:
            forward = process.linked(op)
            assert (forward.name, forward.step, forward.module) == (f"aten::{forward_name}", 1, op.module)
            assert (forward.stack, forward.module_call) == (op.forward_stack, op.module_call)
    recomputed = process.find("aten::tanh", phase="backward", step=1)
    assert [(op.module, op.node) for op in recomputed] == [("blocks.1", ""), ("blocks.0", "")] * (reentrant is not None)
    assert len(process.find(role="loss")) == 2


def test_the_marks_hold_the_state_of_each_step(recorded):
    model, kept = Net(), []
    initial = {name: content_of(tensor) for name, tensor in model.named_parameters()}
    process = read_process(recorded(lambda: kept.append(fit(model))))

    def marks(role, step):
        return {op.name: op.reads[0].content for op in process.find(role=role, step=step, module_class="Net")}

    parameters = dict(model.named_parameters())
    assert marks("initial parameter", 0) == initial
    assert marks("parameter", 1) == {name: content_of(tensor) for name, tensor in parameters.items()}
    assert marks("gradient", 1) == {name: content_of(tensor.grad) for name, tensor in parameters.items()}
    assert marks("buffer", 1) == {name: content_of(tensor) for name, tensor in model.named_buffers()}
    assert marks("optimizer state", 1) == {
        f"{name}.{key}": content_of(value)
        for name, tensor in parameters.items()
        for key, value in kept[0].state[tensor].items()
    }
    settings = process.one(role="hyperparameters", step=1).arguments
    assert (settings["lr"], settings["betas[1]"]) == ([0.125], [0.999])
    output = process.one(role="model output", step=1).reads[0]
    assert output.digest == process.one(role="module output", step=1, module="blocks.1").reads[0].digest
    assert output.digest == process.one("aten::sum", step=1, phase="forward").reads[0].digest


def test_names_are_those_of_the_model_and_not_of_its_copies_or_slices(recorded):
    def job():
        model = copy.deepcopy(mlp()[0])
        model[2:](torch.ones(2, 8))

    assert read_process(recorded(job)).one("aten::addmm").module == "4"


def test_a_loop_with_no_optimizer_steps_by_hand(recorded):
    weight = torch.ones(8, requires_grad=True)

    def job():
        for _ in range(2):
            weight.square().sum().backward()
            firstdiff.step()

    gradients = read_process(recorded(job)).find(role="leaf gradient")
    assert [(op.step, op.reads[0].digest) for op in gradients] == [(step, content_of(weight * 2)) for step in (0, 1)]
    firstdiff.step()


def test_an_optimizer_that_calls_another_makes_one_step(recorded):
    class Wrapper(torch.optim.SGD):
        def step(self):
            if self.fails:
                raise ValueError
            super().step()

    def job():
        _, optimizer = train(make_optimizer=torch.optim.SGD, steps=1)
        wrapper = Wrapper(optimizer.param_groups)
        sum(weight.sum() for weight in wrapper.param_groups[0]["params"]).backward()
        wrapper.fails = True
        with pytest.raises(ValueError):
            wrapper.step()
        wrapper.fails = False
        wrapper.step()
        torch.eye(2)

    last = read_process(recorded(job)).one("aten::eye")
    assert (last.step, last.phase) == (2, "other")


def test_only_the_steps_asked_for(tmp_path):
    with firstdiff.record(tmp_path, steps="1:3"):
        train(steps=5)
    process = read_process(tmp_path)
    assert {op.step for op in process.ops} == {1, 2}
    assert (process.fate, process.facts["record.reached_end"]) == ("finished", "1")
    assert {op.module for op in process.find("aten::addmm")} == {"0", "4"}
    assert unlinked(process) == []


def test_a_setting_is_dated_when_it_changes(recorded):
    def job():
        for threads in (1, 1, 2):
            torch.set_num_threads(threads)
            torch.ones(1)
            firstdiff.step()

    process = read_process(recorded(job))
    assert [fact[1:] for fact in process.fact_history if fact[0] == "setting.threads"] == [("1", 0), ("2", 2)]
    assert process.facts["torch.version"] == torch.__version__
    assert process.facts["package.pytest"] == pytest.__version__
