"""Tensors are compared by their values, however these are stored."""

import enum

import numpy as np
import pytest
import torch
from scenario import STEPS, batches, mlp, scenario
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, functionalize, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import firstdiff
from support.trace_reader import read_process

pytestmark = pytest.mark.filterwarnings("ignore")


def verdict(recorded, first, second):
    """Of two runs whose model returns what these functions make."""
    runs = [recorded(lambda make=make: (torch.manual_seed(0), nn.Identity()(make()))) for make in (first, second)]
    return firstdiff.diff(*runs).raw["verdict"]


def waves():
    return torch.randn(5, 7, dtype=torch.cfloat)


@scenario("conjugated")
def test_a_conjugate_too_many(bad):
    filters = nn.Parameter(waves())
    optimizer = torch.optim.SGD([filters], 0.1)
    for _ in range(STEPS):
        signal = waves()
        signal = signal.conj() if bad else signal  # finds: code_path at step 0
        optimizer.zero_grad()
        (signal * filters).sum(0).abs().sum().backward()
        optimizer.step()


@scenario("aten::_conj gives")
def test_the_imaginary_part_of_a_conjugate(bad):
    signal = waves()
    signal = signal.conj() if bad else signal  # finds: code_path at step 0
    nn.Identity()(signal.imag.exp())


@scenario()
def test_a_conjugate_that_is_stored_or_only_flagged(bad):
    filters = nn.Parameter(waves())
    optimizer = torch.optim.SGD([filters], 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        product = (waves() * filters).conj()
        nn.Identity()(product.resolve_conj() if bad else product).imag.clone().sum().backward()
        optimizer.step()


@scenario()
def test_sparse_gradients_against_dense_ones(bad):
    model = nn.Sequential(nn.Embedding(30, 8, sparse=bad), mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randperm(30)[:6]).relu().sum().backward()
        optimizer.step()


@scenario()
def test_a_sparse_gradient_is_no_second_origin(bad):
    table = nn.Embedding(30, 8, sparse=bad)
    optimizer = torch.optim.SGD(table.parameters(), 0.25)
    for _ in range(STEPS):
        optimizer.zero_grad()
        table(torch.arange(6)).pow(4 if bad else 2).mean().backward()  # finds: argument at step 0
        optimizer.step()


@scenario()
def test_the_gradient_of_a_wrapper_with_no_optimizer(bad):
    weight = nn.Parameter(TwoTensor(torch.randn(4, 4), torch.randn(4, 4)))
    weight.register_hook(lambda gradient: gradient * (2 if bad else 3))  # finds: argument at step 0
    (torch.randn(3, 4) @ weight).sum().backward()


@scenario()
def test_a_fault_behind_a_sparse_gradient(bad):
    table = nn.Embedding(30, 8, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        table(torch.randint(30, (20,))).square().sum().backward()
        table.weight.grad.mul_(0.5 if bad else 0.25)  # finds: argument at step 0
        optimizer.step()


@scenario()
def test_equal_integers_with_another_scale(bad):
    integers = torch.randint(100, (40,), dtype=torch.uint8)
    quantized = torch._make_per_tensor_quantized_tensor(integers, 0.5 if bad else 0.25, 3)  # finds: argument at step 0
    nn.Identity()(quantized[::2])


@scenario()
def test_a_fault_under_two_transforms(bad):
    model, (inputs, labels) = mlp(), batches()

    def loss(weights, row, label):
        logits = functional_call(model, weights, row)
        return F.cross_entropy(logits / (3 if bad else 2), label)  # finds: argument at step 0

    vmap(grad(loss), (None, 0, 0))(dict(model.named_parameters()), inputs[0], labels[0])


def by_channel(scales, axis):
    integers = torch.arange(9, dtype=torch.uint8).view(3, 3)
    return torch._make_per_channel_quantized_tensor(integers, torch.tensor(scales), torch.zeros(3).long(), axis)


class Box(torch.Tensor):
    """A wrapper that does not say what it holds."""

    def __new__(cls, inner, **attributes):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        vars(box).update(inner=inner, **attributes)
        return box

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*tree_map_only(Box, lambda box: box.inner, args), **kwargs or {})


class Scaled(Box):
    def __tensor_flatten__(self):
        return ["inner"], {"scale": self.scale}


class Recipe:
    def __init__(self, rounding):
        self.rounding = rounding


def scaled_by(*contexts):
    return [lambda context=context: Scaled(thin(9), scale=context) for context in contexts]


def thin(*shape):
    return torch.randn(shape).relu()


def repeated_entries():
    return torch.sparse_coo_tensor([[4, 1, 4, 4]], torch.randn(4, 3), (6, 3))


EQUAL = {
    "conjugated": (lambda: waves().mH, lambda: waves().mH.resolve_conj()),
    "negated": (lambda: waves().conj().imag, lambda: -waves().imag),
    "tiny conjugated": (lambda: waves()[0, :2].conj(), lambda: waves()[0, :2].conj_physical()),
    "coordinates": (lambda: thin(40, 50).to_sparse(), lambda: thin(40, 50)),
    "tiny sparse": (lambda: thin(2, 2).to_sparse(), lambda: thin(2, 2)),
    "no entries": (lambda: torch.zeros(4, 5).to_sparse(), lambda: torch.zeros(4, 5)),
    "sparse complex": (lambda: waves().to_sparse(1), waves),
    "repeated entries": (repeated_entries, lambda: repeated_entries().to_dense()),
    "rows": (lambda: thin(6, 8).to_sparse_csr(), lambda: thin(6, 8)),
    "columns": (lambda: thin(6, 8, 2).to_sparse_csc(dense_dim=1), lambda: thin(6, 8, 2)),
    "blocks": (lambda: torch.randn(2, 6, 8).to_sparse_bsr((3, 2)), lambda: torch.randn(2, 6, 8)),
    "blocks by columns": (lambda: thin(6, 8).to_sparse_bsc((2, 4)), lambda: thin(6, 8)),
    "broadcast": (lambda: thin(96).expand(30000, 96), lambda: thin(96).repeat(30000, 1)),
    "huge broadcast": (lambda: thin(64).expand(2**40, 64),) * 2,
    "wrapper": (lambda: Box(thin(9), is_cached=True), lambda: Box(thin(9), is_cached=False)),
    "wrapper's context": scaled_by(*((Recipe("up"), {"a", "b"}, torch.device("cuda", rank)) for rank in (0, 1))),
}
DIFFERENT = {
    "conjugated": (waves, lambda: waves().conj()),
    "negated": (lambda: waves().imag, lambda: waves().conj().imag),
    "sparse shape": [lambda rows=rows: torch.sparse_coo_tensor([[1]], [2.0], (rows,)) for rows in (8, 9)],
    "huge sparse": [lambda row=row: torch.sparse_coo_tensor([[row], [5]], [2.0], (2**25, 2**25)) for row in (1, 2)],
    "zero point": [lambda at=at: torch.quantize_per_tensor(torch.ones(9) - at, 1, at, torch.qint8) for at in (0, 1)],
    "channel scales": (lambda: by_channel([1.0, 2, 3], 0), lambda: by_channel([1.0, 2, 4], 0)),
    "channel axis": (lambda: by_channel([1.0, 2, 3], 0), lambda: by_channel([1.0, 2, 3], 1)),
    "huge broadcast": (lambda: thin(2**18).expand(2**18, -1), lambda: thin(2**18).expand(2**18, -1).t()),
    "wrapper": (lambda: Box(thin(9)), lambda: Box(thin(9) + 1)),
    "wrapper's label": (lambda: Box(thin(9), format="fp4"), lambda: Box(thin(9), format="nf4")),
    "wrapper's scale": scaled_by(2.0, 3.0),
    "wrapper's text": scaled_by("fp4", "nf4"),
    "wrapper's enum": scaled_by(*enum.Enum("Rounding", "UP DOWN")),
    "wrapper's flag": scaled_by(True, False),
    "wrapper's dtype": scaled_by(torch.float16, torch.bfloat16),
    "wrapper's object": scaled_by(Recipe("up"), Recipe("down")),
    "wrapper's function": scaled_by(lambda x: x * 2, lambda x: x * 3),
    "wrapper's array": scaled_by(np.arange(3), np.ones(3)),
    "wrapper's gap": scaled_by((1, None), (None, 1)),
}


def fingerprints(makers):
    return [(torch.manual_seed(0), firstdiff.fingerprint(make()))[1] for make in makers]


@pytest.mark.parametrize("name", EQUAL)
def test_equal_values(recorded, name):
    first, second = fingerprints(EQUAL[name])
    assert first == second
    assert verdict(recorded, *EQUAL[name]) == "identical"


@pytest.mark.parametrize("name", DIFFERENT)
def test_different_values(recorded, name):
    first, second = fingerprints(DIFFERENT[name])
    assert first != second
    assert verdict(recorded, *DIFFERENT[name]) == "diverged"


def test_a_wrapper_that_may_hold_more_than_its_tensors_is_not_called_equal(recorded):
    assert verdict(recorded, lambda: Box(thin(9), scale=2.0), lambda: Box(thin(9), scale=3.0)) == "inconclusive"


def test_a_context_that_cannot_be_read_is_not_called_equal(recorded):
    assert verdict(recorded, *scaled_by(iter([1]), iter([2]))) == "inconclusive"


@scenario()
def test_a_tangent_is_an_input(bad):
    model, x = mlp(), torch.randn(3, 8)
    with forward_ad.dual_level():
        direction = torch.full_like(x, 2.0 if bad else 1.0)  # finds: argument at step 0
        output = model(forward_ad.make_dual(x, direction).mul_(2)[1:]).exp()
        firstdiff.watch("slope", forward_ad.unpack_dual(output).tangent)


def test_an_op_is_not_blamed_for_packed_weights(recorded):
    def job(scale):
        torch.manual_seed(0)
        packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(thin(4, 8), scale, 0, torch.qint8))
        nn.Identity()(torch.ops.quantized.linear_dynamic(thin(3, 8), packed))

    first = recorded(job, 0.1)
    assert firstdiff.diff(first, recorded(job, 0.1)).verdict == "identical"
    (finding,) = firstdiff.diff(first, recorded(job, 0.2)).findings
    assert (finding.cause, finding.confidence) == ("upstream", "low")


def test_jagged_tensors_differ_by_their_offsets(recorded):
    def cut_at(row):
        return lambda: torch.nested.nested_tensor_from_jagged(thin(5, 2), torch.tensor([0, row, 5]))

    assert [verdict(recorded, cut_at(2), cut_at(row)) for row in (2, 3)] == ["identical", "diverged"]


TRANSFORMS = {
    "grad": lambda model, x: grad(lambda x: (model(x) + torch.ones(4) * torch.tensor(2.0)).sum())(x),
    "grad and value": lambda model, x: grad_and_value(lambda x: model(x).square().mean())(x),
    "vjp": lambda model, x: vjp(model, x)[1](torch.ones(3, 4)),
    "vmap": lambda model, x: vmap(lambda row: model(F.dropout(row)), 1, randomness="different")(x.t()),
    "jvp": lambda model, x: jvp(model, (x,), (torch.ones_like(x),)),
    "jacobians": lambda model, x: (jacrev(model)(x), jacfwd(model)(x)),
    "hessian": lambda model, x: hessian(lambda x: model(x).sum())(x[0]),
    "functionalize": lambda model, x: functionalize(lambda x: model(x.clone().mul_(2)))(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_repeats_itself_and_all_is_read(recorded, name):
    runs = [recorded(lambda: TRANSFORMS[name](mlp(), torch.randn(3, 8))) for _ in range(2)]
    assert firstdiff.diff(*runs).raw["verdict"] == "identical"
    process = read_process(runs[0])
    assert process.summaries[0]["unreadable"] == 0
    assert process.find(kind="first seen") == []


def test_a_fingerprint_inside_transforms_is_of_the_whole_batch():
    whole, seen = torch.randn(2, 3, 4), []

    def look(row):
        seen.append(firstdiff.fingerprint(row))
        return row.sum()

    vmap(vmap(grad(look), 1), 1)(whole)
    assert seen == [firstdiff.fingerprint(whole.permute(1, 2, 0))]
