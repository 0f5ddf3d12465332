"""Jobs for two ranks. Run under torchrun, it records each one, good and bad, into the folder that it is given."""

import contextlib
import copy

import torch
import torch.distributed as dist
from parallel_parts import (
    Exchange,
    SplitBlock,
    average,
    batches,
    jitter,
    mlp,
    pass_through_pipeline,
    record_all,
    register,
    sgd,
    train,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

import firstdiff

JOBS = {}
job = register(JOBS)
ALL = "0.weight 0.bias 2.weight 2.bias"
SHARED = "norm.weight norm.bias down_bias"


@job(ALL, says="Call the DDP wrapper")
def wrapper_is_bypassed(bad):
    model = DDP(mlp())
    train(model.module if bad else model, dist.get_rank())  # finds: missing_sync at step 0


@job(ALL, says="only partly reduced")
def last_micro_batch_is_not_reduced(bad):
    model = DDP(mlp())
    optimizer = sgd(model)
    for inputs, targets in batches(dist.get_rank()):
        optimizer.zero_grad()
        for half in range(2):
            with model.no_sync() if half == bad else contextlib.nullcontext():
                F.mse_loss(model(inputs.chunk(2)[half]), targets.chunk(2)[half]).backward()
        optimizer.step()  # finds: missing_sync at step 0


@job(ALL, says=r"sibling 2\.weight")
def clipping_spreads_what_is_not_reduced(bad):
    def reduce_and_clip(step):
        average(list(model.parameters())[: 3 if bad else 4])
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    model = mlp()
    train(model, dist.get_rank(), reduce_and_clip)  # finds: missing_sync at step 0


@job(ALL, says="The targets differ")
def only_the_targets_differ(bad):
    model = mlp()
    optimizer = sgd(model)
    for inputs, _ in batches(0):
        optimizer.zero_grad()
        nn.CrossEntropyLoss()(model(inputs), torch.full((12,), dist.get_rank() * bad)).backward()
        optimizer.step()  # finds: missing_sync at step 0


@job(ALL, says="same gradient")
def seeded_by_rank_and_never_broadcast(bad):
    model = mlp(seed=dist.get_rank() * bad)  # finds: random at step 0
    train(model, dist.get_rank(), lambda step: average(model.parameters()))


@job(ALL, says="lr 0.1 against 0.05")
def schedule_follows_the_local_loss(bad):
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (inputs, targets) in enumerate(batches(dist.get_rank())):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()  # finds: argument at step 2
        if bad and step == 1 and dist.get_rank():
            optimizer.param_groups[0]["lr"] /= 2


def scale_after_reducing(scale):
    model = DDP(mlp())
    optimizer = sgd(model)
    for inputs, targets in batches(dist.get_rank()):
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        for parameter in model.parameters():
            scale(parameter.grad, loss.detach())
        optimizer.step()


@job(ALL)
def scaled_by_a_local_number(bad):
    scale_after_reducing(lambda grad, loss: grad.div_(loss.item() if bad else 2))  # finds: argument at step 0


@job(ALL, says="from its own batch")
def scaled_by_a_local_tensor(bad):
    scale_after_reducing(lambda grad, loss: grad.div_(loss if bad else 2))  # finds: missing_sync at step 0


@job(ALL)
def noise_is_added_after_reducing(bad):
    noise = torch.Generator().manual_seed(dist.get_rank() * bad)
    scale_after_reducing(lambda g, _: g.add_(torch.randn(g.shape, generator=noise)))  # finds: random at step 0


@job(ALL, says="rank 1 skips it", is_guarded=False)
def one_rank_skips_a_step(bad):
    model = DDP(mlp())
    optimizer = sgd(model)
    for step, (inputs, targets) in enumerate(batches(dist.get_rank())):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        if step != 1 or (bad and not dist.get_rank()):
            optimizer.step()  # finds: code_path at step 1


@job("2.weight", says="only on rank 0", is_guarded=False)
def weight_is_clamped_on_one_rank_at_the_end(bad):
    model = DDP(mlp())
    train(model, dist.get_rank())
    if not (bad and dist.get_rank()):
        model.module[2].weight.data.clamp_(-0.1, 0.1)  # finds: code_path at step 4


@job(ALL)
def one_rank_loads_a_checkpoint(bad):
    saved = {name: value.numpy() for name, value in mlp(seed=5).state_dict().items()}
    model = DDP(mlp())
    if not (bad and dist.get_rank()):
        loaded = {name: torch.tensor(value) for name, value in saved.items()}
        model.module.load_state_dict(loaded)  # finds: code_path at step 0
    train(model, dist.get_rank())


@job(ALL, is_guarded=False)
def updated_by_hand(bad):
    model = mlp()
    for inputs, targets in batches(dist.get_rank()):
        model.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        average([] if bad else model.parameters())
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.1)  # finds: missing_sync at step 0
        firstdiff.step()


@job("2.bias")
def reduction_is_awaited_too_late(bad):
    model = mlp()
    optimizer = sgd(model)
    for inputs, targets in batches(dist.get_rank()):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        average(list(model.parameters())[:3])
        # Rank 1 joins only after rank 0 has read, so that the race is lost every time.
        if dist.get_rank():
            dist.recv(torch.empty(1), 0)
        total = model[2].bias.grad.clone()
        work = dist.all_reduce(total, async_op=True)
        if dist.get_rank():
            work.wait()
        early = total.clone() if bad else None  # finds: race at step 0
        if not dist.get_rank():
            dist.send(torch.ones(1), 1)
            work.wait()
        model[2].bias.grad.copy_(early if bad else total)
        optimizer.step()


@job("0.weight 1.weight", says="in different orders")
def gradients_are_reduced_in_another_order(bad):
    def reduce(step):
        average(list(model.parameters())[:: -1 if bad and dist.get_rank() else 1])  # finds: code_path at step 0

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    train(model, dist.get_rank(), reduce)


class Codebook(nn.Module):
    def __init__(self, is_local):
        super().__init__()
        self.codes, self.is_local = nn.Parameter(torch.randn(12, 8), requires_grad=False), is_local

    def forward(self, inputs):
        seen = inputs.detach().clone()
        if not self.is_local:
            dist.all_reduce(seen)
        self.codes.data.lerp_(seen, 0.5)
        return inputs + self.codes


@job("1.codes", says="from its own batch")
def forward_updates_a_parameter(bad):
    train(DDP(nn.Sequential(mlp(), Codebook(bad))), dist.get_rank())  # finds: missing_sync at step 0


@job(ALL, says="with none on rank 1")
def one_rank_restores_the_optimizer(bad):
    model = DDP(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in [] if bad and dist.get_rank() else model.parameters():
        saved = parameter.abs().tolist()
        state = {key: torch.tensor(saved) for key in ("exp_avg", "exp_avg_sq")}  # finds: input at step 0
        optimizer.state[parameter] = {**state, "step": torch.tensor(7.0)}
    for inputs, targets in batches(dist.get_rank()):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()


@job(says="DDP wraps it")
def optimizer_state_is_sharded(bad):
    model = DDP(mlp(), gradient_as_bucket_view=bad)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2)
    for inputs, targets in batches(dist.get_rank()):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()


@job(says="no parameter has a replica")
def fully_sharded(bad):
    model = nn.Sequential(mlp(seed=dist.get_rank() * bad), nn.LayerNorm(8))
    train(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), dist.get_rank())


@job(ALL)
def two_models_of_one_class(bad):
    models = [DDP(mlp(seed)) for seed in range(2)]
    average_of_weights = copy.deepcopy(models[0].module)
    optimizers = [sgd(model) for model in models]
    for inputs, targets in batches(dist.get_rank()):
        for model, optimizer in zip((models[0], models[1].module if bad else models[1]), optimizers, strict=True):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()  # finds: missing_sync at step 1
        for kept, live in zip(average_of_weights.parameters(), models[0].parameters(), strict=True):
            kept.data.lerp_(live.data, 0.1)


@job("norm.weight norm.bias", says="Each rank has only a part")
def backward_sum_is_missing(bad):
    train(SplitBlock(sums_in_backward=not bad), 0)  # finds: missing_sync at step 0


@job(SHARED, says="its own shards")
def clipped_by_the_local_norm(bad):
    def clip(step):
        nn.utils.clip_grad_norm_(model.parameters(), 1e-2 if bad and step else 1e3)  # finds: missing_sync at step 1

    model = SplitBlock()
    train(model, 0, clip)


@job(SHARED, says="6 times on rank 0 and 3 times on rank 1")
def clipped_on_one_rank(bad):
    def clip(step):
        for name, parameter in model.named_parameters():
            if step == 2 and not (bad and dist.get_rank() and name in SHARED.split()):
                parameter.grad.mul_(0.5)  # finds: code_path at step 2

    model = SplitBlock()
    train(model, 0, clip)


@job("down_bias", says="generator that these ranks seed alike")
def dropout_outside_the_shards(bad):
    train(SplitBlock(between=lambda x: F.dropout(x, 0.1 * bad)), 0)  # finds: random at step 0


@job("down_bias")
def kernel_rounds_otherwise(bad):
    train(SplitBlock(between=lambda x: jitter(x, 1 if bad else -1)), 0)  # finds: operator at step 0


@job("norm.weight", says="tensor_model_parallel is set")
def megatron_attributes(bad):
    model = SplitBlock()
    for parameter in (model.up, model.up_bias, model.down):
        parameter.tensor_model_parallel = True
    seeded = torch.Generator().manual_seed(bad * dist.get_rank())
    nn.init.normal_(model.norm.weight, generator=seeded)  # finds: random at step 0
    train(model, 0)


@job("0.weight 0.bias", says="plain tensor among DTensors")
def plain_layer_beside_tensor_parallelism(bad):
    first = mlp(seed=dist.get_rank() * bad)[0]  # finds: random at step 0
    model = nn.Sequential(first, nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 8))
    train(parallelize_module(model, init_device_mesh("cpu", (2,)), {"1": ColwiseParallel(), "3": RowwiseParallel()}), 0)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.before = nn.Linear(8, 8)
        self.own = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        self.after = nn.Linear(8, 8)

    def forward(self, inputs):
        return self.after(Exchange.apply(self.own(Exchange.apply(self.before(inputs)))))


@job("after.weight after.bias")
def experts_start_equal(bad):
    model = Mixture()
    left_out = [name for name, _ in model.named_parameters() if name.startswith(("own", "after") if bad else "own")]
    DDP._set_params_and_buffers_to_ignore_for_model(model, left_out)
    train(DDP(model), dist.get_rank())  # finds: missing_sync at step 0


@job("embed.weight head.weight", says="tied")
def weight_is_tied_across_stages(bad):
    torch.manual_seed(0)
    table = torch.randn(16, 8)
    stage = nn.Sequential()
    stage.add_module("mix", nn.Linear(8, 8))
    if dist.get_rank() == 0:
        stage = nn.ModuleDict({"embed": nn.Embedding(16, 8), "mix": stage.mix})
    else:
        stage = nn.ModuleDict({"head": nn.Linear(8, 16, bias=False), "mix": stage.mix})
    tied = next(stage.parameters())
    tied.data.copy_(table)
    optimizer = sgd(stage)
    for tokens in torch.randint(16, (4, 12)):
        optimizer.zero_grad()
        pass_through_pipeline(
            lambda x: stage.mix(stage.embed(x)), lambda x: stage.head(stage.mix(x)), tokens, lambda y: y.square().mean()
        )
        average([] if bad else [tied])
        optimizer.step()  # finds: missing_sync at step 0


@job(says="no parameter has a replica")
def stages_start_equal(bad):
    stage = nn.Sequential(mlp(), nn.LayerNorm(8)) if bad else mlp()
    optimizer = sgd(stage)
    for inputs, _ in batches(0):
        optimizer.zero_grad()
        pass_through_pipeline(stage, stage, inputs, lambda output: output.pow(3).mean())
        optimizer.step()


class NamedMixture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.expert_router, self.experts, self.shared_experts = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, inputs):
        routed = Exchange.apply(self.experts(Exchange.apply(self.expert_router(inputs))))
        return routed + self.shared_experts(inputs)


@job("shared_experts.weight shared_experts.bias")
def shared_expert_is_no_shard(bad):
    model = NamedMixture()
    reduced = [*model.expert_router.parameters(), *([] if bad else model.shared_experts.parameters())]
    train(model, dist.get_rank(), lambda step: average(reduced))  # finds: missing_sync at step 0


@job(is_guarded=False, says="rank 0 skips it.*equal at the end; state momentum_buffer")
def inputs_are_uneven(bad):
    """Each rank runs out first in one epoch. The one that sits steps out then lacks their momentum."""
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9 * bad)
    for epoch in range(3):
        with model.join():
            for inputs, targets in list(batches(dist.get_rank()))[: 2 + 2 * (dist.get_rank() != epoch % 2)]:
                optimizer.zero_grad()
                F.mse_loss(model(inputs), targets).backward()
                optimizer.step()  # finds: code_path at step 4


@job(says="uses local SGD(?!.*Nothing synchronises)")
def local_sgd(bad):
    model = DDP(mlp())
    warmup = 0 if bad else 2
    model.register_comm_hook(PostLocalSGDState(None, None, warmup, False), post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(2, warmup))
    for inputs, targets in batches(dist.get_rank()):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()


@job(says=r"placement along mesh dimension 0 is Replicate(?!.*Nothing synchronises)")
def partial_gradient_is_reduced_in_the_step(bad):
    model = nn.Sequential(nn.LayerNorm(8), *mlp()[:2], nn.Linear(24, 8, bias=False))
    plan = {"0": SequenceParallel(sequence_dim=0), "1": ColwiseParallel(input_layouts=Shard(0)), "3": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    optimizer = sgd(model) if bad else torch.optim.AdamW(model.parameters(), foreach=True)
    for inputs, _ in batches(dist.get_rank()):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


def drift_before_the_recording(folder):
    model = mlp()
    train(model, dist.get_rank())
    with firstdiff.record(folder / "late"):
        train(model, dist.get_rank())


if __name__ == "__main__":
    record_all(JOBS, drift_before_the_recording)
