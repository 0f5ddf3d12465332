"""audited_jobs.py JOB: many small jobs in one process. A `# finds:` comment marks each faulty line."""

import functools
import hashlib
import itertools
import os
import random
import signal
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

custom_op = torch.library.custom_op
digest = hashlib.sha256()


def note(*values):
    for value in values:
        digest.update(value.detach().double().numpy().tobytes() if torch.is_tensor(value) else repr(value).encode())


def train(layer, dtype=torch.float32, rate=0.1, make_optimizer=torch.optim.SGD, steps=1, scale=1.0):
    model = nn.ModuleDict({"up": nn.Linear(16, 32), "down": nn.Linear(32, 4)}).to(dtype)
    optimizer = make_optimizer(model.parameters(), rate)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (step + 1)
        output = model["down"](layer(model["up"](torch.randn(24, 16).to(dtype))))
        (scale * F.cross_entropy(output.float(), torch.randint(4, (24,)))).backward()
        optimizer.step()
        optimizer.zero_grad()
    note(*model.parameters())


def function(name, forward, backward):
    def saving(context, x):
        context.save_for_backward(x)
        return forward(x)

    def loading(context, gradient):
        return backward(gradient, *context.saved_tensors)

    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(saving), "backward": staticmethod(loading)}
    ).apply


def side_op(name):
    """Makes a custom op of a function, and a layer that adds its result outside autograd."""

    def make(body):
        op = custom_op(f"test::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor")
        return lambda x: x + op(x.detach())

    return make


calls, sizes, tickets, total = 0, [], itertools.count(), torch.zeros(())
own_random, own_numpy = random.Random(1), np.random.default_rng(1)


class Kahan(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            owed = self.state[weight].setdefault("owed", torch.zeros_like(weight))
            before = weight.clone()
            weight.add_(owed.add_(weight.grad, alpha=-self.param_groups[0]["lr"]))
            owed.add_(before - weight)


class Interrupted(Exception):
    pass


def ops_with_side_effects():
    inner_calls = 0

    @side_op("counts")
    def counts(x):
        global calls
        nonlocal inner_calls
        calls, inner_calls = calls + 1, inner_calls + next(tickets) + 1
        sizes.append(len(x))
        return x * 2

    @side_op("noisy")
    def noisy(x):
        noise = np.random.rand(32) + own_numpy.random(32) + random.random() + own_random.random()
        return x * torch.from_numpy(noise).to(x.dtype)

    @side_op("draws")
    def draws(x):
        return torch.rand_like(x)

    @side_op("accumulates")
    def accumulates(x):
        return x * total.add_(1)

    @side_op("prints")
    def prints(x):
        print("said once")
        return x.neg()

    train(lambda x: prints(accumulates(draws(noisy(counts(x))))))
    train(counts, steps=2)
    note(calls, inner_calls, sizes, next(tickets), total, own_random.random(), own_numpy.random())


def signal_inside_a_check():
    def interrupt(*_):
        raise Interrupted

    @side_op("signals")
    def signals(x):
        if x.dtype == torch.float64:
            signal.raise_signal(signal.SIGUSR1)
        return x.neg()

    signal.signal(signal.SIGUSR1, interrupt)
    try:
        signals(torch.ones(3))
    except Interrupted:
        print("interrupted")


def quantized(x):
    scale = x.abs().max() / 7
    return (x / scale).round() * scale


def healthy():
    signal_inside_a_check()
    ops_with_side_effects()
    note(F.layer_norm(torch.randn(4, 8) * 1e30, (8,)), torch.as_strided_copy(torch.arange(9.0)[4:], (3,), (1,), 0))
    train(function("Cube", lambda x: x**3, lambda gradient, x: 3 * gradient * x * x))
    train(function("Reverse", torch.clone, lambda gradient, _: -gradient))
    train(function("Spike", lambda x: (x > 0).to(x.dtype), lambda gradient, x: gradient / (1 + x * x)))
    train(function("Quantize", lambda x: quantized(x).tanh(), lambda gradient, x: gradient / x.cosh() ** 2))
    train(F.gelu, torch.bfloat16, 1e-5, Kahan)
    train(F.gelu, torch.bfloat16, 1e-5, steps=2)
    train(lambda x: x / torch.tensor([300, 301, 1000] * 8).to(x.dtype)[:, None], torch.bfloat16, 100)
    # Sums that cancel, values on the edge of a floor, and ops that take other paths under a dispatch mode.
    train(lambda x: x + (x - x.mean(1, keepdim=True)).sum(1, keepdim=True) + (torch.arange(32) * 0.1 // 0.1) / 32)
    train(lambda x: x.sigmoid().cumprod(1) + (x.view(4, 6, 32).transpose(0, 1) @ x.new_ones(32, 32)).flatten(0, 1))
    block = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(), nn.TransformerEncoderLayer(32, 2, 16))
    # On the CPU, these add up long rows of equal terms in order.
    convolution = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    images = (torch.randn(8, 3, 96, 96) + 3).contiguous(memory_format=torch.channels_last)
    F.cross_entropy(convolution(images).mean((2, 3)), torch.arange(8)).backward()
    with torch.autocast("cpu"):
        train(block, make_optimizer=torch.optim.AdamW)
    note(*block.buffers(), *torch.utils.data.DataLoader(torch.rand(4, 2), 2, shuffle=True, num_workers=1))
    train(F.silu, steps=3)
    note(torch.get_rng_state(), random.getstate(), np.random.rand())
    print("digest", digest.hexdigest())


launches = itertools.count()
square = function("Square", torch.square, lambda gradient, x: 2.1 * gradient * x)


@custom_op("test::products", mutates_args=())
def products(factors: list[torch.Tensor], *, gain: float) -> torch.Tensor:
    return factors[0] * factors[1] * gain


def keep_factors(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs[0])


# It forgets the gain.
products.register_autograd(lambda ctx, g: [g * x for x in reversed(ctx.saved_tensors)], setup_context=keep_factors)


def faulty():
    @side_op("unordered")
    def unordered(x):
        return sum(x[:, [column]] for column in random.sample(range(32), 32)).expand_as(x).clone()

    @side_op("ignores_strides")
    def ignores_strides(x):
        return 2 * x.as_strided(x.shape, (x.shape[1], 1))

    @side_op("variance")
    def variance(x):
        return ((x + 300).square().mean(1, keepdim=True) - (x + 300).mean(1, keepdim=True).square()).expand_as(x) + 0

    @side_op("glitches")
    def glitches(x):
        result = x * 2
        if next(launches) == 0:
            result.view(torch.int32)[3, 5] ^= 1 << 20
        return result

    train(lambda x: unordered(x))  # finds: operator, is nondeterministic
    train(lambda x: ignores_strides(x.T).T)  # finds: operator, on contiguous copies
    train(lambda x: variance(x))  # finds: operator, far from the same call in float64
    train(lambda x: square(x))  # finds: operator, The backward of Square is not the derivative
    train(F.gelu, torch.bfloat16, 1e-5)  # finds: precision, 4 of 4 parameters
    train(lambda x: x + torch.arange(250, 282).bfloat16().sin())  # finds: precision, 256 and 257 both become 256
    train(F.gelu, torch.float16, scale=1e-7)  # finds: precision, A gradient underflows in float16
    train(lambda x: products([x, x.sin()], gain=2.0))  # finds: operator, The backward of test::products
    train(F.relu)
    train(lambda x: glitches(x))  # finds: operator, once in 11 calls on the same inputs, in 1 of 768 elements


def flipped_bit():
    """PyTorch's own op, once the hook repeats it without Python. Call 4 is the job's third, and call 5 its repeat."""
    odd_calls = {"hardsigmoid": 4, "hardswish_": 5}

    def kernel(name, calls, x):
        result = (x if name.endswith("_") else x.clone()).clamp_(0, 1)
        if next(calls) == odd_calls[name]:
            result.view(torch.int32)[3, 5] ^= 1 << 20
        return result

    library = torch.library.Library("aten", "IMPL")
    name = sys.argv[2]
    library.impl(name, functools.partial(kernel, name, itertools.count()), "CPU")
    for _ in range(4):
        getattr(torch.ops.aten, name)(torch.full((32, 32), 0.5))


def ranks():
    def summed(x):
        dist.all_reduce(x := x.clone())
        return x

    dist.init_process_group("gloo")
    is_odd = dist.get_rank() == 1
    reducing_op = side_op("sums")(summed)
    train(function("Sum", summed, lambda gradient, _: gradient))
    train(function("Column", torch.sin, lambda gradient, x: summed(gradient * x.cos())))
    # Only one rank sees a new shape, so a repeated collective would hang.
    train(lambda x: reducing_op(x.T.contiguous() if is_odd else x).view(24, 32))
    train(function("Wrong", torch.sin, lambda gradient, x: gradient * x.cos() * (1 + is_odd)))
    os.write(1, f"digest {dist.get_rank()} {digest.hexdigest()}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    {"healthy": healthy, "faulty": faulty, "flipped_bit": flipped_bit, "ranks": ranks}[sys.argv[1]]()
