"""Recording changes no result, adds no op, and keeps nothing alive."""

import copy
import gc
import io
import pickle
import threading
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from workloads import mlp, train, transformer

import firstdiff
from support.audit import audit, state_of
from support.trace_reader import read_process

pytestmark = pytest.mark.filterwarnings("ignore")


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def through(model, x=None):
    """Both passes and a step, so that every kind of mark meets the tensors."""
    output = model(torch.randn(3, 4) if x is None else x)
    output.sum().backward()
    torch.optim.SGD(model.parameters(), momentum=0.5).step()
    return output, list(model.parameters())


class Calls(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 4) if weight is None else weight)

    def forward(self, x):
        return self.function(x, self.weight)


class Logged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Logged.calls += 1
        return super().__torch_function__(function, types, args, kwargs)


def function_subclass():
    Logged.calls = 0
    output, _ = through(Calls(torch.mm, torch.randn(4, 4).as_subclass(Logged)), torch.randn(3, 4).as_subclass(Logged))
    return torch.tensor(Logged.calls), output.as_subclass(torch.Tensor)


def function_mode():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watching():
        return through(net()), torch.tensor(len(seen))


def wrapper_subclass():
    output, (weight,) = through(Calls(torch.mm, TwoTensor(torch.randn(4, 4), torch.randn(4, 4))))
    return output.a, weight.b


def nested(layout):
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)
    output = nn.Linear(4, 2)(x)
    output.to_padded_tensor(0.0).sum().backward()
    return output.unbind()


def quantized():
    x = torch.randn(3, 4)
    kinds = (torch.qint8, torch.quint8, torch.quint4x2)
    model = torch.ao.quantization.quantize_dynamic(net())
    return model(x), [nn.Identity()(torch.quantize_per_tensor(x, 0.1, 1, kind)).dequantize() for kind in kinds]


def meta():
    with torch.device("meta"):
        return torch.tensor(through(net())[0].shape, device="cpu")


def fake():
    with torch._subclasses.FakeTensorMode():
        shape = through(net())[0].shape
    return torch.tensor(shape)


def shrunk_storage():
    model = net()
    model[0].weight.untyped_storage().resize_(0)
    return through(model[2])[0], nn.Identity()(model[0].weight).new_ones(1)


def unused_lazy_module():
    model = Calls(torch.mm)
    model.lazy = nn.LazyBatchNorm1d()
    return through(model)[0]


def per_sample_gradients():
    model = net()

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), torch.randn(3, 4))


def forward_mode():
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.randn(3, 4), torch.randn(3, 4))
        return torch.autograd.forward_ad.unpack_dual(net()(dual)).tangent


def scripted_with_a_seed():
    def draw(x):
        torch.manual_seed(3)
        return torch.jit.wait(torch.jit.fork(torch.neg, x)) + torch.rand(2)

    return torch.jit.script(draw)(torch.ones(2))


def reloaded():
    file = io.BytesIO()
    torch.save(net(), file)
    model = pickle.loads(pickle.dumps(torch.load(io.BytesIO(file.getvalue()), weights_only=False)))
    return through(copy.deepcopy(model))


def within(context):
    with context:
        return through(net())


def inference():
    with torch.inference_mode():
        return net()(torch.randn(3, 4))


def swapped():
    model = net()
    through(model)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(4, 4)))
    return through(model)


CASES = {
    "sparse": lambda: through(Calls(torch.sparse.mm), torch.eye(4).to_sparse()),
    "sparse rows": lambda: through(Calls(torch.mm), torch.eye(4).to_sparse_csr()),
    "nested": lambda: nested(torch.strided),
    "jagged": lambda: nested(torch.jagged),
    "quantized": quantized,
    "meta": meta,
    "fake": fake,
    "mkldnn": lambda: nn.ReLU()(torch.randn(3, 4).to_mkldnn()).to_dense(),
    "complex": lambda: through(Calls(lambda x, w: (x.conj() @ w.cfloat()).conj().imag), torch.randn(3, 4).cfloat()),
    "huge view": lambda: torch.ones(1).expand(2**31, 2**31)[5, :3].clone(),
    "many dimensions": lambda: nn.Identity()(torch.ones([1] * 70)).flatten(),
    "shrunk storage": shrunk_storage,
    "lazy module": lambda: through(nn.Sequential(nn.LazyLinear(3), Calls(lambda x, w: x @ w[:3]))),
    "unused lazy module": unused_lazy_module,
    "vmap": per_sample_gradients,
    "hessian": lambda: torch.func.hessian(net())(torch.randn(4)),
    "vectorized jacobian": lambda: torch.autograd.functional.jacobian(net(), torch.randn(4), vectorize=True),
    "functionalize": lambda: torch.func.functionalize(net())(torch.randn(3, 4)),
    "forward mode": forward_mode,
    "function subclass": function_subclass,
    "function mode": function_mode,
    "wrapper subclass": wrapper_subclass,
    "dispatch mode": lambda: within(FlopCounterMode(display=False)),
    "anomaly mode": lambda: within(torch.autograd.detect_anomaly()),
    "saved on cpu": lambda: within(torch.autograd.graph.save_on_cpu()),
    "inference mode": inference,
    "jit.script": lambda: through(torch.jit.script(net())),
    "jit.script with a seed": scripted_with_a_seed,
    "jit.trace": lambda: through(torch.jit.trace(net(), torch.randn(3, 4))),
    "fx": lambda: through(torch.fx.symbolic_trace(net())),
    "export": lambda: through(torch.export.export(net(), (torch.randn(3, 4),)).module()),
    "strict export": lambda: through(torch.export.export(net(), (torch.randn(3, 4),), strict=True).module()),
    "pickling": reloaded,
    "swapped tensors": swapped,
}


def results_of(case):
    torch.manual_seed(0)
    return [firstdiff.fingerprint(tensor) for tensor in tree_leaves(case())]


@pytest.mark.parametrize("name", CASES)
def test_results_stay_the_same(recorded, name):
    expected, results = results_of(CASES[name]), []
    process = read_process(recorded(lambda: results.extend(results_of(CASES[name]))))
    assert results == expected != []
    assert process.fate == "finished"


def test_tensors_that_cannot_be_read_are_counted(recorded):
    process = read_process(recorded(CASES["mkldnn"]))
    assert process.one("aten::relu").reads[0].evidence == "unreadable"
    assert process.summaries[0]["unreadable"] >= 2


@pytest.mark.parametrize("case", [fake, meta])
def test_trying_a_model_out_without_values_computes_and_marks_nothing(recorded, case):
    process = read_process(recorded(case))
    assert [op.name for op in process.ops if op.accesses and op.kind in ("compute", "mark")] == []


def test_the_profiler_sees_the_same_ops(recorded):
    counts = []

    def job():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(transformer)
        counts.append(Counter(event.name for event in profile.events()))

    job()
    assert audit(read_process(recorded(job))) == []
    assert counts[0] == counts[1]


def test_a_dispatch_mode_sees_the_same_ops(recorded):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[-1].append(op)
            return op(*args, **kwargs or {})

    def job():
        seen.append([])
        with Listing():
            train()

    seen = []
    job()
    recorded(job)
    assert seen[0] == seen[1]


def test_autograd_still_takes_a_gradient_without_copying_it(recorded):
    weight, addresses = torch.ones(100, requires_grad=True), []
    weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    recorded(lambda: weight.exp().sum().backward())
    assert addresses == [weight.grad.data_ptr()]


def test_memory_is_freed_at_once(recorded):
    def job():
        model, optimizer = train()
        output = model(torch.ones(2, 6))
        tensors = [output, *model.parameters(), model[0].weight.grad, optimizer.state[model[0].weight]["exp_avg"]]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        objects = [weakref.ref(thing) for thing in (*tensors, *model.modules(), optimizer)]
        del model, optimizer, output, tensors
        assert [reference() for reference in objects] == [None] * len(objects)
        assert all(storage.expired() for storage in storages)

    train()
    gc.disable()
    try:
        recorded(job)
    finally:
        gc.enable()


def test_threads_train_side_by_side(recorded):
    def work(model, x):
        for _ in range(20):
            through(model, x)
            mlp()

    def job():
        torch.manual_seed(0)
        models = [net() for _ in range(4)]
        threads = [threading.Thread(target=work, args=(model, torch.randn(3, 4))) for model in models]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)
        states.append(state_of(*models))

    states = []
    job()
    process = read_process(recorded(job))
    assert states[0] == states[1]
    assert Counter(op.thread for op in process.find("aten::tanh")) == dict.fromkeys((1, 2, 3, 4), 20)
    assert all(process.linked(op).thread == op.thread for op in process.find("aten::tanh_backward"))


def test_recordings_start_and_end_while_another_thread_runs_ops(recorded):
    done = threading.Event()

    def work():
        while not done.is_set():
            net()(torch.ones(64, 4)).sum().backward()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        fates = {read_process(recorded(train)).fate for _ in range(4)}
    finally:
        done.set()
        thread.join()
    assert fates == {"finished"}
