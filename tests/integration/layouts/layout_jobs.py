"""One small transformer under many layouts, healthy and faulty. `layout_jobs.py FOLDER` records those for its ranks."""

import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import firstdiff
from support import ROOT

STEPS, ROWS, TOKENS, WIDTH, HEAD, WORDS = 4, 8, 6, 16, 4, 22
LONG = 60
CHECKPOINT = {}
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.scale = HEAD**-0.5

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in (self.query, self.key, self.value))
        weights = (q @ k.transpose(-1, -2) * self.scale).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.down(self.act(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def batch(step, part=0, parts=1):
    words = torch.randint(WORDS, (ROWS, TOKENS + 1), generator=torch.Generator().manual_seed(step))[part::parts]
    return words[:, :-1], words[:, 1:]


def adam(model, lr=1e-2):
    return torch.optim.AdamW(model.parameters(), lr=lr)


def train(model, part=0, parts=1, *, optimizer=None, steps=range(STEPS), before=None, reduce=None, bfloat16=False):
    optimizer = optimizer or adam(model)
    for step in steps:
        inputs, labels = batch(before(step) if before else step, part, parts)
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=bfloat16):
            loss = loss_of(model(inputs), labels)
        loss.backward()
        if reduce:
            reduce(step)
        optimizer.step()
    return model


def one():
    train(Model())


def one_bfloat16():
    train(Model(), bfloat16=True)


def one_accumulating():
    model = Model()
    optimizer = adam(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(2):
            inputs, labels = batch(step, part, 2)
            (loss_of(model(inputs), labels) / 2).backward()
        optimizer.step()


def with_dropout(model):
    model.blocks["1"].act = nn.Sequential(nn.GELU(), nn.Dropout(0.1))
    return model


def one_dropout():
    train(with_dropout(Model()))


def infer(model, part=0, parts=1):
    with torch.no_grad():
        model(batch(0, part, parts)[0])


def one_inference():
    infer(Model())


def ddp(model=None, **options):
    train(DistributedDataParallel(model or Model()), RANK, RANKS, **options)


def ddp_bfloat16():
    ddp(bfloat16=True)


def ddp_dropout():
    ddp(with_dropout(Model()))


def ddp_other_data():
    ddp(before=lambda step: step + 100 * (step == 2 and RANK == 1))


def ddp_other_seed():
    ddp(Model(seed=1))


def ddp_other_rate():
    model = Model()
    ddp(model, optimizer=adam(model, lr=2e-2))


def ddp_other_activation():
    model = Model()
    model.blocks["1"].act = nn.SiLU()
    ddp(model)


def reduced_by_hand(skipped=None, sums_from=STEPS):
    model = Model()

    def reduce(step):
        for name, parameter in model.named_parameters():
            if (name, step) != skipped:
                dist.all_reduce(parameter.grad)
                parameter.grad /= RANKS if step < sums_from else 1

    train(model, RANK, RANKS, reduce=reduce)


def gradient_not_reduced():
    reduced_by_hand(skipped=("blocks.0.up.weight", 2))


def sum_for_mean():
    reduced_by_hand(sums_from=1)


def sharded(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (RANKS,))
    for part in (*model.blocks.values(), model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp():
    train(sharded(Model()), RANK, RANKS)


def fsdp_other_epsilon():
    model = sharded(Model())

    def before(step):
        model.blocks["1"].norm.eps = 1e-2 if step >= 2 and RANK == RANKS - 1 else 1e-5
        return step

    train(model, RANK, RANKS, before=before)


def fsdp_resumed():
    """From the weights that one process has after two steps, without the optimizer's state."""
    model = Model()
    model.load_state_dict(CHECKPOINT)
    train(sharded(model), RANK, RANKS, steps=range(2, STEPS))


def split(model, mesh=None):
    plan = {"attention.out": RowwiseParallel(), "up": ColwiseParallel(use_local_output=False)}
    plan |= {f"attention.{name}": ColwiseParallel() for name in ("query", "key", "value")}
    for block in model.blocks.values():
        parallelize_module(block, mesh or init_device_mesh("cpu", (RANKS,)), plan | {"down": RowwiseParallel()})
    return model


def tensor_parallel():
    train(split(Model()))


def tensor_parallel_inference():
    infer(split(Model()))


def tensor_parallel_other_scale():
    model = split(Model())
    model.blocks["1"].attention.scale = (WIDTH // RANKS) ** -0.5
    infer(model)


def tensor_parallel_swapped_shards():
    model = Model()
    whole = model.blocks["1"].up.weight.detach()
    up = split(model).blocks["1"].up
    mine = whole.chunk(RANKS)[RANKS - 1 - RANK].clone()
    up.weight = nn.Parameter(DTensor.from_local(mine, up.weight.device_mesh, [Shard(0)]))
    train(model)


def sequence_parallel():
    """The norms' gradients are partial values."""
    model, mesh = Model(), init_device_mesh("cpu", (RANKS,))
    for block in model.blocks.values():
        plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel()}
        block.norm.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh).redistribute(mesh, [Shard(1)]))
        parallelize_module(block, mesh, plan)
    train(model)


def fsdp_and_tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    train(sharded(split(Model(), mesh["tp"]), mesh["dp"]), RANK // 2, 2)


def hybrid_sharded():
    train(sharded(Model(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))), RANK, RANKS)


class Reduce(torch.autograd.Function):
    """Adds the ranks' values up, either on the way forward or on the way back."""

    @staticmethod
    def forward(context, x, is_forward):
        context.is_forward, x = is_forward, x.clone()
        if is_forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.is_forward:
            dist.all_reduce(gradient)
        return gradient, None


class SplitBlock(Block):
    reduces = True

    def cut(self, part):
        self.up.weight = nn.Parameter(self.up.weight.detach().chunk(RANKS)[part].clone())
        self.up.bias = nn.Parameter(self.up.bias.detach().chunk(RANKS)[RANK].clone())
        self.down.weight = nn.Parameter(self.down.weight.detach().chunk(RANKS, 1)[RANK].clone())

    def forward(self, x):
        x = x + self.attention(x)
        partial = self.down(self.act(self.up(Reduce.apply(self.norm(x), False))))
        return x + (Reduce.apply(partial, True) if self.reduces else partial)


def split_by_hand(parts=(RANK, RANK), unreduced_from=STEPS):
    model = Model()
    for block, part in zip(model.blocks.values(), parts, strict=True):
        block.__class__ = SplitBlock
        block.cut(part)

    def before(step):
        model.blocks["1"].reduces = step < unreduced_from
        return step

    train(model, before=before)


def output_not_reduced():
    split_by_hand(unreduced_from=1)


def same_shard_twice():
    split_by_hand(parts=(RANK, 0))


def pipeline(epsilon=1e-5, renames=False, loss=loss_of, scale_grads=True):
    model = Model()
    model.blocks["1"].norm.eps = epsilon
    del model.blocks[str(1 - RANK)]
    setattr(model, "embed" if RANK else "head", None)
    if renames:
        model = nn.Sequential(*filter(None, (model.embed, *model.blocks.values(), model.head)))
    shapes = batch(0, 0, 2)[0], *(torch.zeros(ROWS // 2, TOKENS, size, requires_grad=True) for size in (WIDTH, WORDS))
    stage = PipelineStage(model, RANK, RANKS, torch.device("cpu"), shapes[RANK].contiguous(), shapes[RANK + 1])
    schedule, optimizer = ScheduleGPipe(stage, 2, loss, scale_grads=scale_grads), adam(model)
    for step in range(STEPS):
        inputs, labels = batch(step)
        optimizer.zero_grad()
        schedule.step(target=labels) if RANK else schedule.step(inputs.contiguous())
        optimizer.step()


def pipeline_renamed():
    pipeline(renames=True)


def pipeline_other_epsilon():
    pipeline(epsilon=1e-2)


def pipeline_undivided():
    pipeline(loss=lambda logits, labels: 5 * loss_of(logits, labels), scale_grads=False)


def with_batch_norm(model):
    model.blocks["1"].norm = nn.BatchNorm1d(TOKENS)
    return model


def one_batch_norm():
    train(with_batch_norm(Model()))


def ddp_batch_norm():
    ddp(with_batch_norm(Model()))


def one_clipped():
    model = Model()
    train(model, reduce=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def clipped_by_one_rank():
    model = sharded(Model())

    def clip(_):
        gradients = [parameter.grad.to_local() for parameter in model.parameters()]
        norm = nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient.mul_(0.1 / norm)

    train(model, RANK, RANKS, reduce=clip)


def chaotic(scales_from=LONG):
    """Steps so large that each magnifies the difference that the last one left."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    wrapped = DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    for step, inputs in enumerate(torch.randn(LONG, 8, 4)[:, RANK::RANKS]):
        optimizer.zero_grad()
        (wrapped(inputs * (1 + (step >= scales_from))) - inputs).sin().square().mean().backward()
        optimizer.step()


def one_long():
    chaotic()


def ddp_long():
    chaotic()


def ddp_long_then_faulty():
    chaotic(scales_from=5)


def example(bug=False):
    return runpy.run_path(ROOT / "examples" / "layouts.py")["train"](bug)


def example_with_bug():
    example(bug=True)


JOBS = {
    1: [
        one,
        one_bfloat16,
        one_accumulating,
        one_dropout,
        one_inference,
        one_batch_norm,
        one_clipped,
        one_long,
        example,
    ],
    2: [
        *(ddp, ddp_bfloat16, ddp_dropout, ddp_other_data, ddp_other_seed, ddp_other_rate, ddp_other_activation),
        *(reduced_by_hand, gradient_not_reduced, sum_for_mean, fsdp, fsdp_other_epsilon, fsdp_resumed),
        *(tensor_parallel, tensor_parallel_inference, tensor_parallel_other_scale, tensor_parallel_swapped_shards),
        *(sequence_parallel, split_by_hand, output_not_reduced, same_shard_twice),
        *(pipeline, pipeline_renamed, pipeline_other_epsilon, pipeline_undivided, ddp_batch_norm, clipped_by_one_rank),
        *(ddp_long, ddp_long_then_faulty, example, example_with_bug),
    ],
    4: [ddp, fsdp_other_epsilon, split_by_hand, fsdp_and_tensor_parallel, hybrid_sharded],
}


def record_all(folder):
    CHECKPOINT.update(train(Model(), steps=range(2)).state_dict())
    for job in JOBS[RANKS]:
        with firstdiff.record(folder / f"{job.__name__}-{RANKS}"):
            job()


def check_that_recording_changes_nothing(folder):
    plain = example()
    with firstdiff.record(folder / "example_again-2"):
        recorded = example()
    torch.testing.assert_close(plain.state_dict(), recorded.state_dict(), rtol=0, atol=0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    record_all(Path(sys.argv[1]))
    if RANKS == 2:
        check_that_recording_changes_nothing(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
