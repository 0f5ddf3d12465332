"""Records variants of jobs with real compiled kernels, in one process. Usage: compiled_jobs.py KIND FOLDER."""

import contextlib
import ctypes
import json
import runpy
import sys
import types
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.utils import counters

import firstdiff
from support import ROOT

EXAMPLE = ROOT / "examples" / "compiled.py"
EXTENSION = """
#include <ATen/ops/empty_like.h>
#include <torch/csrc/utils/pybind.h>
static float slip = 0;
// As in Transformer Engine, no signature says that it takes tensors.
at::Tensor scale(pybind11::handle input, pybind11::handle holder, double factor) {
    at::Tensor x = input.cast<at::Tensor>(), copy = holder.attr("data").cast<at::Tensor>();
    at::Tensor y = at::empty_like(x);
    for (int64_t i = 0; i < x.numel(); i++) {
        y.data_ptr<float>()[i] = copy.data_ptr<float>()[i] = x.data_ptr<float>()[i] * factor + slip;
    }
    return y;
}
// As its quantizers do, this returns an object that holds the tensor.
pybind11::object pack(pybind11::handle input, pybind11::handle holder_class) {
    at::Tensor x = input.cast<at::Tensor>(), data = at::empty_like(x);
    memcpy(data.data_ptr(), x.data_ptr(), x.nbytes());
    return holder_class(pybind11::arg("data") = data);
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("scale", &scale, pybind11::arg("x"), pybind11::arg("copy"), pybind11::arg("factor"));
    m.def("pack", &pack);
    m.def("set_slip", [](float value) { slip = value; });
}
"""
# The kernel that goes wrong, and in which of its calls.
sabotage = {"kernel": None, "countdown": 0}


def plant_in_generated_kernels():
    """Below firstdiff's wrapper, so that the kernel itself seems to compute a wrong element."""
    from torch._inductor.async_compile import AsyncCompile

    wait = AsyncCompile.wait

    def faulty(name, kernel):
        def run(*args):
            kernel(*args)
            if sabotage["kernel"] and name.startswith(sabotage["kernel"]):
                sabotage["countdown"] -= 1
                if sabotage["countdown"] == 0:
                    ctypes.c_float.from_address(args[-1].data_ptr()).value += 1

        return run

    def waiting(self, scope):
        wait(self, scope)
        scope.update({name: faulty(name, scope[name]) for name in scope if name.startswith("cpp_fused")})

    AsyncCompile.wait = waiting


class Awkward(nn.Module):
    """Concatenates, scatters, draws and updates buffers, so that its kernels share and reuse memory."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(12, 8), nn.Linear(8, 8), nn.BatchNorm1d(24)

    def forward(self, ids, noise):
        x = self.table(ids) + noise
        joined = torch.cat([self.mix(x), x.sin(), x.softmax(1)], 1)
        return nn.functional.dropout(self.norm(joined), 0.2).square().mean()


def awkward(shifts=False):
    torch.manual_seed(0)
    model = torch.compile(Awkward(), fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randint(12, (6,)), torch.tensor([0.5 * (shifts and step == 1)] * 8)).backward()
        optimizer.step()


def example(*words, kernel=None, call=0):
    sabotage.update(kernel=kernel, countdown=call)
    sys.argv[1:] = words
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def inductor_variants(_folder):
    plant_in_generated_kernels()

    def boxed(*words):
        with torch._inductor.config.patch(cpp_wrapper=True):
            example(*words)

    return {
        "plain": example,
        "good": example,
        "again": example,
        "forward": lambda: example(kernel="cpp_fused_gelu_1", call=6),
        "backward": lambda: example(kernel="cpp_fused_gelu_gelu_backward", call=3),
        "bug": lambda: example("--bug"),
        "eager": lambda: example("--eager"),
        "boxed": boxed,
        "boxed_bug": lambda: boxed("--bug"),
        "awkward": awkward,
        "awkward_again": awkward,
        "awkward_input": lambda: awkward(shifts=True),
    }


def variants_around(scale):
    """`scale` takes a tensor, a factor and an error to make."""

    def train(factor=2.0, slip_at=None):
        torch.manual_seed(0)
        model = nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            model(scale(torch.randn(4, 8), factor, float(step == slip_at))).square().mean().backward()
            optimizer.step()
        print("final weights:", model.weight.tolist())

    return {
        "plain": train,
        "good": train,
        "again": train,
        "slip": lambda: train(slip_at=1),
        "factor": lambda: train(3.0),
    }


def triton_variants(_folder):
    import triton
    import triton.language as tl

    hidden = torch.zeros(1)

    @triton.jit
    def scale_kernel(x, y, address, factor, block: tl.constexpr):
        places = tl.program_id(0) * block + tl.arange(0, block)
        slip = tl.load(address.to(tl.int64).to(tl.pointer_type(tl.float32)))
        tl.store(y + places, tl.load(x + places) * factor + slip)

    def scale(x, factor, slip):
        y = torch.empty_like(x)
        hidden.fill_(slip)
        scale_kernel[(2,)](x, y, hidden.data_ptr(), factor, block=16)
        return y

    globals()["tl"] = tl
    return variants_around(scale)


def extension_variants(folder):
    from torch.utils import cpp_extension

    (folder / "scaling.cpp").write_text(EXTENSION)
    extension = cpp_extension.load("scaling", [str(folder / "scaling.cpp")], build_directory=str(folder))

    def scale(x, factor, slip):
        copy = torch.zeros_like(x)
        extension.set_slip(slip)
        packed = extension.pack(x, types.SimpleNamespace)
        return extension.scale(packed.data, types.SimpleNamespace(data=copy), factor) + copy

    return variants_around(scale)


def main(kind, folder):
    """What each variant prints goes beside its run, with what Dynamo made of it."""
    for name, job in globals()[f"{kind}_variants"](folder).items():
        torch.compiler.reset()
        counters.clear()
        recording = contextlib.nullcontext() if name == "plain" else firstdiff.record(folder / name)
        with (folder / f"{name}.txt").open("w") as output, contextlib.redirect_stdout(output):
            with recording:
                job()
            print(json.dumps([counters["stats"], counters["graph_break"], counters["frames"]], sort_keys=True))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
