"""Writes to tensors that were only just computed, in each way that passes no recorded op.

It records into folders below the one that it is given, and prints the digests that each aten::neg, and each mark of an
updated weight, should have read. It has a process of its own, since an extension that another test has loaded can
forbid all reuse.
"""

import ctypes
import functools
import json
import os
import sys
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack

import firstdiff
from firstdiff._record import kernels, sessions

FOLDER = Path(sys.argv[1])
LIBTORCH = str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")
get_address = ctypes.CDLL(LIBTORCH).aoti_torch_get_data_ptr
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
SOURCE = torch.rand(64, 128, generator=torch.Generator().manual_seed(0))


def flip_at(address):
    ctypes.c_uint32.from_address(address + 40).value ^= 1 << 22


def flip(tensor):
    """As hardware would, or C++: nothing that firstdiff watches is called."""
    address = ctypes.c_void_p()
    get_address(ctypes.byref(ctypes.c_void_p(tensor._cdata)), ctypes.byref(address))
    flip_at(address.value)


def through_a_capsule(x):
    capsule = to_dlpack(x)
    flip_at(ctypes.c_void_p.from_address(capsule_pointer(capsule, b"dltensor")).value)


def through_an_old_pointer(x):
    address = x.data_ptr()
    x.mul_(2)
    flip_at(address)


def through_shared_memory(x):
    x.share_memory_().mul_(2)
    flip(x)


def on_a_thread(x):
    thread = threading.Thread(target=lambda: (x.sum(), flip(x)))
    thread.start()
    thread.join()


def with_callbacks_off(x):
    torch.autograd._enable_record_function(False)
    x.add_(1)
    torch.autograd._enable_record_function(True)


def while_muted(x):
    with sessions.current.trace.muted():
        x.add_(1)


class Spoiling(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        flip(args[0])
        return func(*args)


def in_a_mode(x):
    with Spoiling():
        x.sum()


bystanders = []


@torch.library.custom_op("tests::overrun", mutates_args=())
def overrun(x: torch.Tensor) -> torch.Tensor:
    flip(bystanders.pop())
    return x.clone()


def out_of_a_custom_ops_bounds(x):
    bystanders.append(x)
    overrun(SOURCE)


def by_an_extension_that_is_given_no_tensor(x):
    kernels._ExtensionFunction("extension", "spoil", lambda: (x.mul_(2), flip(x)), [])()


def by_a_backend(x):
    options = dist.AllreduceOptions()
    GLOO.allreduce([x], options).wait()
    flip(x)


def by_a_collective(x):
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    flip(x)


WAYS = {
    "none": lambda x: None,
    "data": lambda x: x.data.add_(1),
    "numpy": lambda x: x.numpy().fill(1),
    "array": lambda x: np.asarray(x.view(-1)[3:]).fill(1),
    "dlpack": lambda x: flip_at(np.from_dlpack(x).ctypes.data),
    "pointer": lambda x: flip_at(x.data_ptr()),
    "storage": lambda x: x.untyped_storage().byteswap(torch.float32),
    "apply": lambda x: x.apply_(lambda value: value + 1),
    "map": lambda x: x.map_(SOURCE, min),
    **{
        way.__name__: way
        for way in (
            *(through_a_capsule, through_an_old_pointer, through_shared_memory, on_a_thread, with_callbacks_off),
            *(while_muted, in_a_mode, out_of_a_custom_ops_bounds, by_an_extension_that_is_given_no_tensor),
            *(by_a_backend, by_a_collective),
        )
    },
}


def read_after(way):
    x = SOURCE * 2
    way(x)
    x.neg()
    return firstdiff.fingerprint(x).digest


class Spoil(torch.autograd.Function):
    """Stands for a backward function in C++."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        result = gradient * 2
        flip(result)
        result.neg()
        digests["in_backward"] = firstdiff.fingerprint(result).digest
        return result


def train(fault):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(24)))
    optimizer = torch.optim.SGD(layers.parameters(), 0.1, momentum=0.9)
    for step in range(2):
        strike = functools.partial(lambda step, place, x: step == 1 and place == fault and flip(x), step)
        strike("weight", layers[0].weight)
        saved = layers[0](SOURCE).tanh()
        x = saved + 1
        strike("activation", x)
        x = layers[1:](x * 2)
        strike("saved", saved)
        optimizer.zero_grad()
        x.sum().backward()
        strike("gradient", layers[0].weight.grad)
        optimizer.step()


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()
        self.spoil()


def decorated(step):
    @functools.wraps(step)
    def stepping(self):
        step(self)
        self.spoil()

    return stepping


def update_in_each_way():
    """An array that was made long before writes to the weight, after the optimizer's last op."""
    torch.optim.Adagrad.step = decorated(torch.optim.Adagrad.step)
    kinds = {"subclass": Subclass, "decorator": torch.optim.Adagrad}
    for way in ("none", "closure", "hook", *kinds):
        layer = nn.Linear(128, 128, bias=False)
        optimizer = kinds.get(way, torch.optim.SGD)(layer.parameters(), 0.1)
        optimizer.spoil = functools.partial(layer.weight.detach().numpy().fill, 1)
        if way == "hook":
            optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.spoil())
        backward = functools.partial(lambda layer: layer(SOURCE).sum().backward(), layer)
        if way == "closure":
            optimizer.step(backward)
        else:
            backward()
            optimizer.step()
        updated[way] = firstdiff.fingerprint(layer.weight).digest


def record(name, job, *args):
    with firstdiff.record(FOLDER / name):
        job(*args)


def try_each_way():
    digests.update((name, read_after(way)) for name, way in WAYS.items())
    Spoil.apply(SOURCE.clone().requires_grad_()).sum().backward()
    digests["none again"] = read_after(WAYS["none"])
    extension = ModuleType("extension")
    extension.__file__, extension.Spoiler = LIBTORCH, type("Spoiler", (), {})
    kernels._patch_extension(extension)
    digests["by_a_method_of_an_extension"] = read_after(flip)


torch.set_num_threads(1)
# The first optimizer imports modules, which in some releases run ops.
torch.optim.SGD([SOURCE.clone()])
for fault in ("healthy", "weight", "activation", "saved", "gradient"):
    record(fault, train, fault)
os.environ["FIRSTDIFF_REREAD"] = "1"
for fault in ("healthy", "activation"):
    record(f"{fault}-reread", train, fault)
del os.environ["FIRSTDIFF_REREAD"]

updated = {}
record("updates", update_in_each_way)
digests = {}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
GLOO = dist.group.WORLD._get_backend(torch.device("cpu"))
record("ways", try_each_way)
dist.destroy_process_group()
print(json.dumps([digests, updated]))
