"""On real models, the trace accounts for every value, and recording changes none."""

import signal
from functools import partial

import pytest
import torch
import workloads
from torch import nn, optim
from workloads import train

from firstdiff import _adapters
from firstdiff._record import facts
from support.audit import audit, state_of, unlinked
from support.trace_reader import read_process

MODELS = {
    "transformer": workloads.transformer,
    "convolution": workloads.convolution,
    "recurrent": workloads.recurrent,
    "embedding": workloads.embedding,
    "llama": workloads.llama,
    "autocast transformer": partial(workloads.autocast, workloads.transformer),
    "autocast convolution": partial(workloads.autocast, workloads.convolution),
    "checkpoint": partial(workloads.checkpointed, use_reentrant=False),
    "reentrant checkpoint": partial(workloads.checkpointed, use_reentrant=True),
    "selective checkpoint": workloads.selectively_checkpointed,
}
PLAIN_AND_FOREACH = ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "Rprop")
OPTIMIZERS = [
    *((name, {"foreach": foreach}) for name in PLAIN_AND_FOREACH for foreach in (False, True)),
    *(("SGD", {"momentum": 0.9, "nesterov": True, kind: True}) for kind in ("maximize", "foreach", "fused")),
    *(("RMSprop", {"centered": True, "momentum": 0.5, "foreach": foreach}) for foreach in (False, True)),
    *((name, {"fused": True}) for name in ("Adagrad", "Adam", "AdamW")),
    ("AdamW", {"fused": True, "amsgrad": True}),
    ("LBFGS", {"max_iter": 3}),
]


@pytest.fixture
def faithfully_recorded(recorded):
    def record(*args, **kwargs):
        states = []
        process = read_process(recorded(lambda: states.append(state_of(*train(*args, **kwargs)))))
        assert states == [state_of(*train(*args, **kwargs))]
        assert process.fate == "finished"
        assert {op.step for op in process.find(phase="backward")} == {0, 1}
        return process

    return record


@pytest.mark.parametrize("name", MODELS)
def test_models(faithfully_recorded, name):
    process = faithfully_recorded(MODELS[name])
    assert audit(process) == []
    assert unlinked(process) == []


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers(faithfully_recorded, name, options):
    assert audit(faithfully_recorded(make_optimizer=partial(getattr(optim, name), **options))) == []


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler(faithfully_recorded, fused):
    assert audit(faithfully_recorded(make_optimizer=partial(optim.AdamW, fused=fused), scaled=True)) == []


@pytest.mark.parametrize("optimizer", [optim.SparseAdam, optim.SGD, optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(faithfully_recorded, optimizer):
    assert audit(faithfully_recorded(partial(workloads.embedding, sparse=True), optimizer)) == []


def test_clipping_averaging_and_reloading(recorded, tmp_path):
    def job():
        model, optimizer = train(workloads.convolution)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn())
        average.update_parameters(model)
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
        for holder, state in zip((model, optimizer), torch.load(tmp_path / "saved.pt"), strict=True):
            holder.load_state_dict(state)
        optimizer.step()
        average.update_parameters(model)

    assert audit(read_process(recorded(job))) == []


def test_the_audit_sees_what_it_looks_for(recorded):
    older = torch.ones(8)

    def job():
        changed = torch.ones(8)
        changed.numpy()[3] = 2
        return changed.sum(), torch.empty(8).neg(), older.abs()

    assert audit(read_process(recorded(job))) == [
        "aten::abs reads memory that no op made",
        "aten::neg reads unwritten memory in self",
        "aten::sum reads other values than aten::ones left in self",
    ]


def test_modules_that_are_made_in_forward_cost_only_their_own_naming(recorded, monkeypatch):
    visits = []
    children = _adapters.children
    monkeypatch.setattr(_adapters, "children", lambda module: visits.append(1) or children(module))

    def job(count):
        layers, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))), torch.ones(2)
        layers[0](x)
        visits.clear()
        for layer in layers:
            x = nn.Sequential(layer, nn.Tanh())(x)
        assert len(visits) < 10 * count

    process = read_process(recorded(job, 50))
    assert [op.module for op in process.ops if op.name == "aten::addmm"][1:] == [str(index) for index in range(50)]


@pytest.mark.parametrize("is_removed", [False, True])
def test_what_a_signal_handler_raises_reaches_the_job(recorded, monkeypatch, is_removed):
    class Preempted(Exception):
        def handle(self, *_):
            if is_removed:
                signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            raise self

    def job():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2)).sum().backward()
        with monkeypatch.context() as patch, pytest.raises(Preempted):
            patch.setattr(facts, "record_settings", lambda _: signal.raise_signal(signal.SIGUSR1))
            optimizer.step()
        torch.eye(2)

    earlier = signal.signal(signal.SIGUSR1, Preempted().handle)
    try:
        last = read_process(recorded(job)).one("aten::eye")
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (last.step, last.phase) == (1, "other")


def test_which_idle_models_are_marked_does_not_depend_on_reused_ids(recorded):
    def train_in_turn(value):
        models = [nn.Linear(2, 2) for _ in range(2)]
        optimizers = [optim.SGD(model.parameters(), 0.1) for model in models]
        idle = [nn.ParameterList(torch.zeros(1) for _ in range(8)) for _ in range(3)]
        with torch.no_grad():
            for weight in idle[value].parameters():
                weight.add_(1)
        for _ in range(1 + value):
            for model, optimizer in zip(models, optimizers, strict=True):
                model(models[0](torch.ones(2))).sum().backward()
                optimizer.step()

    def marks(count):
        spacers = [nn.Parameter(torch.zeros(1)) for _ in range(count)][::2]
        process = read_process(recorded(lambda: [train_in_turn(value) for value in range(3)]))
        del spacers
        return [(op.step, op.name) for op in process.find(kind="mark") if op.role == "parameter"]

    first = marks(0)
    assert first and all(marks(count) == first for count in range(5, 40, 5))
