"""Stand-ins with the signatures of Transformer Engine's and flash-attn's kernels. They only copy, so the same tests run
on the host, on the doubles and on a GPU."""

import itertools

import pytest
import torch
from devices import WIDTH, needs_gpu
from torch import nn

import firstdiff
from firstdiff._record.kernels import _ExtensionFunction
from support.trace_reader import read_process

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
_leftovers = itertools.count()


def spoil(tensor):
    """What a caching allocator's block holds: never the same twice."""
    return tensor.copy_(torch.full(tensor.shape, next(_leftovers) % 251, dtype=tensor.dtype))


def copy_of(tensor, slips=False):
    return (tensor.cpu() + slips).to(tensor.device)


def run_steps(device, kernel, bad_input=None, bad_kernel=None):
    for step in range(3):
        x = (torch.arange(1.0, WIDTH) * (1.5 if step == bad_input else 1.0)).to(device)
        firstdiff.watch("out", kernel(nn.Identity()(x), step == bad_kernel))
        firstdiff.step()


def origins(recorded, device, make_kernel, **fault):
    runs = [recorded(lambda fault=each: run_steps(device, make_kernel(device), **fault)) for each in ({}, fault)]
    report = firstdiff.diff(*runs)
    assert not report.compared.unfingerprinted
    return [(finding["cause"], finding["step"], finding["a"]["op"]) for finding in report.raw["findings"]]


def extension(name, function, parameters=()):
    """The stand-in's slip is state that is not among its arguments."""

    def call(slips, *args):
        return _ExtensionFunction("tex", name, lambda *args: function(slips, *args), parameters)(*args)

    return call


class Storage:
    __slots__ = ("_data", "_transpose", "quantizer")


class Quantized(torch.Tensor):
    @staticmethod
    def __new__(cls, data):
        self = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device=data.device)
        self._data, self._transpose = data, None
        return self

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def in_storage(data):
    storage = Storage()
    storage._data, storage.quantizer = data, {"owner": storage}
    return storage


def through_objects(wrap):
    quantize = extension("quantize", lambda _, x: wrap(copy_of(x)))
    dequantize = extension("dequantize", lambda slips, packed: copy_of(packed._data, slips))
    return lambda _: lambda x, slips: dequantize(slips, quantize(False, x))


@pytest.mark.parametrize("wrap", [in_storage, Quantized])
def test_tensors_inside_objects_are_followed(recorded, device, wrap):
    assert origins(recorded, device, through_objects(wrap), bad_input=1) == [("argument", 1, "aten::mul")]
    assert origins(recorded, device, through_objects(wrap), bad_kernel=2) == [("operator", 2, "tex::dequantize")]


def test_a_call_with_no_tensor_is_no_op(recorded, device):
    make = _ExtensionFunction("tex", "make", lambda count: torch.ones(count).to(device), ["count"])
    process = read_process(recorded(lambda: nn.Identity()(make(3))))
    assert process.find("aten::ones") and not process.find("tex::make")


def with_workspace(name):
    def make_kernel(device):
        workspace = torch.empty(256, dtype=torch.uint8, device=device)
        gemm = extension("gemm", lambda slips, x, lent: (spoil(lent), copy_of(x, slips))[1], ["A", name])
        return lambda x, slips: gemm(slips, x, workspace)

    return make_kernel


@pytest.mark.parametrize(("name", "step"), [("workspace", 0), ("workspace", 2), ("arg1", 2)])
def test_a_workspace_is_no_input(recorded, device, name, step):
    assert origins(recorded, device, with_workspace(name), bad_kernel=step) == [("operator", step, "tex::gemm")]
    assert origins(recorded, device, with_workspace(name), bad_input=step) == [("argument", step, "aten::mul")]


_slips = []


@torch.library.custom_op("stand_in::attention", mutates_args=())
def attention(q: torch.Tensor, dropout_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    return q.clone(), spoil(torch.empty(2, dtype=torch.int64, device=q.device))


@torch.library.custom_op("stand_in::attention_backward", mutates_args=("dq",))
def attention_backward(out: torch.Tensor, dq: torch.Tensor, dropout_p: float, rng_state: torch.Tensor) -> None:
    dq.copy_(copy_of(out, _slips.pop()) if dropout_p == 0 else copy_of(out, rng_state.cpu().sum()))


def flash_attention(dropout_p):
    def kernel(x, slips):
        out, rng_state = attention(x, dropout_p)
        # Leave something in the block that the next allocation gets.
        spoil(torch.empty_like(x))
        _slips.append(slips)
        attention_backward(out, dq := torch.empty_like(x), dropout_p, rng_state)
        return dq

    return lambda _: kernel


def test_a_generators_state_is_an_input_only_with_dropout(recorded, device):
    found = origins(recorded, device, flash_attention(0.0), bad_kernel=0)
    assert found == [("operator", 0, "stand_in::attention_backward")]
    assert origins(recorded, device, flash_attention(0.1)) == [("operator", 0, "stand_in::attention")]


def with_indices(_):
    choose = extension("choose", lambda slips, x: copy_of(torch.arange(len(x)).to(x.device), slips))
    use = extension("use", lambda _, x, indices: copy_of(x, indices.cpu()))
    return lambda x, slips: use(False, x, choose(slips, x))


def test_integers_that_a_kernel_uses_stay_its_input(recorded, device):
    assert origins(recorded, device, with_indices, bad_kernel=2) == [("operator", 2, "tex::choose")]
