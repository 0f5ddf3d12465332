"""Real jobs under a ReplicaGuard. Each returns what test_guard.py asserts on."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import average_gradients, backward, batch, case, caught, flip_bit, hash_of, mesh_of, mlp, state_of, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.checkpoint import save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from firstdiff import ReplicaGuard, diff, record


def ddp_job(dtype=torch.float32):
    model = DistributedDataParallel(mlp().to(dtype))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def fault_at(step, tensor, rank):
    return lambda now: flip_bit(tensor, rank) if now == step else None


def raised(model, optimizer, steps, before_step=lambda step: None, seed=None, **options):
    ReplicaGuard(model, optimizer, **options)
    with caught() as outcome:
        train(model, optimizer, steps, before_step, seed)
    return outcome


@case
def faulty_rank(_):
    model, optimizer = ddp_job(torch.bfloat16)
    ReplicaGuard(model.module, optimizer)
    with caught() as outcome:
        train(model, optimizer, 5, fault_at(2, model.module[3].weight, 2))
    return outcome


@case
def healthy(_):
    states = []
    for guarded in (False, True):
        model, optimizer = ddp_job()
        if guarded:
            ReplicaGuard(model, optimizer, on_drift="repair")
        for step in range(3):
            with model.no_sync():
                backward(model, batch(step + 100))
            backward(model, batch(step))
            optimizer.step()
            optimizer.zero_grad()
        states.append([state_of(model, optimizer), hash_of([torch.get_rng_state()])])
    return states


@case
def every_third_step(_):
    model, optimizer = ddp_job()
    return raised(model, optimizer, 9, fault_at(3, model.module[0].bias, 0), every=3)


@case
def warned(_):
    model, optimizer = ddp_job()
    ReplicaGuard(model, optimizer, on_drift="warn")
    train(model, optimizer, 5, fault_at(1, model.module[0].weight, 3))
    return state_of(model, optimizer)


@case
def repaired(_):
    def harm(step):
        if step == 1:
            flip_bit(model.module[0].weight, 0)
            flip_bit(optimizer.state[model.module[3].bias]["exp_avg_sq"], 1)

    model, optimizer = ddp_job()
    train(model, optimizer, 4)
    clean = state_of(model, optimizer)
    model, optimizer = ddp_job()
    ReplicaGuard(model, optimizer, on_drift="repair")
    train(model, optimizer, 4, harm)
    return [clean, state_of(model, optimizer)]


@case
def hybrid_sharding_with_nan(_):
    model = fully_shard(mlp(), mesh=mesh_of("replicate", "shard"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    guard = ReplicaGuard(model, optimizer, on_drift="repair")
    train(model, optimizer, 2)
    shards = list(model.parameters())
    before = hash_of(shards)
    # The model now holds FSDP's gathered copies.
    model(batch(0))
    if dist.get_rank() == 0:
        shards[0].detach().to_local()[0, 0] = torch.nan
    return [[drift.source for drift in guard.check()], before == hash_of(shards)]


@case
def plain_beside_dtensors(_):
    mesh = mesh_of("dp", "tp")
    model = nn.Sequential(nn.LayerNorm(8), *mlp()[::3])
    parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    return raised(model, optimizer, 3, fault_at(1, model[0].weight, 1), seed=0)


class HandSharded(nn.Module):
    """Tensor parallel over all ranks, with three kinds of shard that start as zeros."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 5), nn.Linear(5, 8, bias=False)
        self.gate_bias, self.adapter = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(8, 5))
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        normed = self.norm(x)
        part = self.down(self.up(normed).tanh() * (1 + self.gate_bias) + normed @ self.adapter)
        dist.all_reduce(part.detach())
        return part


@case
def shards_that_start_equal(_):
    hashes = []
    for guarded in (False, True):
        model = HandSharded()
        optimizer = torch.optim.Adam(model.parameters())
        if guarded:
            ReplicaGuard(model, optimizer, on_drift="repair")
        train(model, optimizer, 4, lambda _, model=model: average_gradients(model.norm.parameters()), seed=0)
        hashes.append(state_of(model, optimizer))
    return hashes


@case
def unreduced_norm(_):
    model = HandSharded()
    return raised(model, torch.optim.SGD(model.parameters(), lr=0.1), 2, seed=0)


def experts_from_one_seed(mark=False, **options):
    model = mlp()
    for parameter in model[3].parameters() if mark else ():
        parameter.allreduce = False
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    outcome = raised(model, optimizer, 5, lambda _: average_gradients(model[:3].parameters()), **options)
    return {**outcome, "experts": hash_of(model[3].parameters())}


@case
def doubtful_experts(_):
    return experts_from_one_seed(on_drift="repair")


@case
def declared_experts(_):
    return [experts_from_one_seed(replicas={"3.*": "none"}), experts_from_one_seed(mark=True)]


@case
def declared_pairs(_):
    return experts_from_one_seed(on_drift="repair", replicas={"3.*": [[0, 1], [2, 3]], "absent": "all"})


@case
def different_seeds_by_hand(_):
    model = mlp(dist.get_rank())
    return raised(
        model, torch.optim.SGD(model.parameters(), lr=0.1), 2, lambda _: average_gradients(model.parameters())
    )


def pipeline(reduces_tie):
    """Four stages from one seed, so that the two in the middle start equal. The ends share a weight."""
    rank, ends = dist.get_rank(), dist.new_group([0, 3])
    torch.manual_seed(0)
    table = nn.Embedding(10, 8)
    stage = nn.ModuleDict(
        {"embed": table} if rank == 0 else {"head": nn.Linear(8, 10)} if rank == 3 else {"mlp": mlp()}
    )
    if rank == 3:
        stage.head.weight = table.weight
    (layer,), optimizer = stage.values(), torch.optim.AdamW(stage.parameters())
    ReplicaGuard(stage, optimizer)
    with caught() as outcome:
        for _ in range(3):
            x, gradient = torch.zeros(6, 8), torch.zeros(6, 8)
            if rank:
                dist.recv(x, rank - 1)
            y = layer(x.requires_grad_() if rank else torch.arange(6))
            if rank < 3:
                dist.send(y.detach(), rank + 1)
                dist.recv(gradient, rank + 1)
            y.backward(gradient if rank < 3 else y.detach())
            if rank:
                dist.send(x.grad, rank - 1)
            if reduces_tie and rank in (0, 3):
                dist.all_reduce(table.weight.grad, group=ends)
            optimizer.step()
            optimizer.zero_grad()
    return outcome


@case
def tied_stages(_):
    return [pipeline(reduces_tie=True), pipeline(reduces_tie=False)]


@case
def zero_redundancy(_):
    model = DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    guard = ReplicaGuard(model, optimizer)
    train(model, optimizer, 3)
    flip_bit(model.module[1].weight, 3)
    with caught() as outcome:
        guard.check()
    return outcome


@case
def compiled_step(_):
    model, optimizer = ddp_job()
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return raised(model, optimizer, 4, fault_at(2, model.module[0].weight, 2))


@case
def zero_by_hand(_):
    model = DistributedDataParallel(mlp())
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters[dist.get_rank() :: 4])
    ReplicaGuard(model, optimizer)
    with caught() as outcome:
        for step in range(5):
            backward(model, batch(step))
            optimizer.step()
            model.zero_grad()
            for index, parameter in enumerate(parameters):
                dist.broadcast(parameter.detach(), index % 4)
            fault_at(2, parameters[0], 1)(step)
    return outcome


@case
def master_copies(_):
    """The bit is one that bfloat16 does not have, so the model never shows it."""
    model = DistributedDataParallel(mlp().bfloat16())
    pairs = [(parameter, parameter.detach().float()) for parameter in model.parameters()]
    optimizer = torch.optim.SGD([master for _, master in pairs], lr=1e-2)
    ReplicaGuard(model, optimizer)
    with caught() as outcome, torch.no_grad():
        for step in range(5):
            with torch.enable_grad():
                backward(model, batch(step).bfloat16())
            for parameter, master in pairs:
                master.grad, parameter.grad = parameter.grad.float(), None
            optimizer.step()
            pairs[2][1].view(torch.int32)[0] ^= 16 * ((step, dist.get_rank()) == (2, 1))
            for parameter, master in pairs:
                parameter.copy_(master)
    return outcome


@case
def two_optimizers(_):
    model = DistributedDataParallel(mlp())
    optimizers = [torch.optim.Adam(model.module[:2].parameters()), torch.optim.Adafactor(model.module[3].parameters())]
    ReplicaGuard(model, optimizers)
    with caught() as outcome:
        for step in range(4):
            backward(model, batch(step))
            if step == 2:
                flip_bit(optimizers[1].state[model.module[3].weight]["row_var"], 1)
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    return outcome


def scaled(overflowing_ranks):
    model, optimizer = ddp_job()
    scaler = torch.amp.GradScaler("cpu")
    ReplicaGuard(model, optimizer)
    with caught() as outcome:
        for step in range(4):
            scaler.scale(model(batch(step)).square().mean()).backward()
            if step in (0, 2) and dist.get_rank() in overflowing_ranks[step]:
                model.module[0].bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return outcome


@case
def skipped_steps(_):
    return [scaled({0: range(4), 2: range(4)}), scaled({0: range(4), 2: [1]})]


@case
def joined(_):
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = ReplicaGuard(model, optimizer)
    with Join([model]):
        train(model, optimizer, 1 + dist.get_rank())
    return len(guard.check())


@case
def rank_that_misses_a_step(_):
    model, optimizer = ddp_job()
    guard = ReplicaGuard(model, optimizer, timeout=3)
    with caught() as outcome:
        for step in range(3):
            backward(model, batch(step))
            dist.barrier()
            if (step, dist.get_rank()) != (1, 2):
                optimizer.step()
            optimizer.zero_grad()
    guard.close()
    return outcome


@case
def only_some_ranks_train(_):
    pair = dist.new_group([1, 3])
    if dist.get_rank() not in (1, 3):
        return {}
    model = DistributedDataParallel(mlp(), process_group=pair)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return raised(model, optimizer, 2, fault_at(1, model.module[0].bias, 3), group=pair)


def saving(folder, on_drift, write):
    model, optimizer = ddp_job()
    guard = ReplicaGuard(model, optimizer, every=100, on_drift=on_drift)
    train(model, optimizer, 2)
    clean = hash_of(model.parameters())
    for parameter in model.parameters():
        flip_bit(parameter, 0)
    with caught() as outcome:
        write(model.state_dict(), checkpoint_id=folder)
        dcp.load(state := copy.deepcopy(model.state_dict()), checkpoint_id=folder)
        outcome["is_clean"] = hash_of(state.values()) == clean
    guard.close()
    return {**outcome, "is_written": folder.exists()}


def save_in_background(state, **options):
    dcp.async_save(state, **options).result()


@case
def checkpoint_refused(folder):
    return [saving(folder, "raise", save), saving(folder, "raise", save_in_background)]


@case
def checkpoint_warned(folder):
    return saving(folder, "warn", save)


@case
def checkpoint_repaired(folder):
    return [saving(folder / "at-once", "repair", save), saving(folder / "later", "repair", save_in_background)]


@case
def checkpoint_of_a_copy(folder):
    return saving(folder, "repair", lambda state, **options: save(copy.deepcopy(state), **options))


def torch_saving(folder, savers, on_drift="raise", every=100, odd_rank=0, before_saving=lambda model: None):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{dist.get_rank()}.pt"
    model, optimizer = ddp_job()
    guard = ReplicaGuard(model, optimizer, every=every, on_drift=on_drift)
    train(model, optimizer, 3, fault_at(2, model.module[0].weight, odd_rank))
    before_saving(model)
    with caught() as outcome:
        if dist.get_rank() in savers:
            torch.save({"model": model.state_dict()}, path)
    dist.barrier()
    guard.close()
    return {**outcome, "file": hash_of(torch.load(path)["model"].values()) if path.exists() else None}


@case
def torch_save_refused(folder):
    return [torch_saving(folder / "all", range(4)), torch_saving(folder / "one", [0], odd_rank=3)]


@case
def torch_save_repaired(folder):
    return [torch_saving(folder / "odd", range(4), "repair"), torch_saving(folder / "clean", [0], odd_rank=None)]


@case
def torch_save_of_other_weights(folder):
    def swap_on_rank_0(model):
        for parameter in model.parameters() if dist.get_rank() == 0 else ():
            parameter.data.mul_(0.5)

    return [
        torch_saving(folder / str(every), [0], every=every, odd_rank=None, before_saving=swap_on_rank_0)
        for every in (1, 100)
    ]


@case
def local_sgd(_):
    def job(faulty_step):
        model = mlp()
        # No average mends a frozen parameter.
        model[0].bias.requires_grad_(False)
        model = DistributedDataParallel(model)
        inner = torch.optim.AdamW(model.parameters())
        model.register_comm_hook(PostLocalSGDState(None, None, 2, False), post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(inner, PeriodicModelAverager(2, warmup_steps=2))
        return raised(model, optimizer, 6, fault_at(faulty_step, model.module[0].bias, 1))

    return [job(None), job(1), job(3)]


@case
def resumed(folder):
    def start():
        model = fully_shard(mlp(), mesh=mesh_of("dp", "tp")["dp"])
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, ReplicaGuard(model, optimizer)

    def get_state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer, guard = start()
    train(model, optimizer, 2, seed=dist.get_rank() // 2)
    save(get_state(), checkpoint_id=folder)
    guard.close()
    model, optimizer, guard = start()
    dcp.load(state := get_state(), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    with caught() as outcome:
        train(model, optimizer, 4, fault_at(3, model[0].weight, 3), seed=dist.get_rank() // 2)
    return outcome


@case
def recorded(folder):
    for name in ("plain", "guarded"):
        with record(folder / name):
            model, optimizer = ddp_job()
            if name == "guarded":
                ReplicaGuard(model, optimizer)
            train(model, optimizer, 3)
    with record(folder / "stopped"):
        model, optimizer = ddp_job()
        raised(model, optimizer, 3, fault_at(1, model.module[0].bias, 1))
    dist.barrier()
    reports = [diff(folder / "plain", folder / name) for name in ("guarded", "stopped")]
    return [[report.verdict, report.compared.steps] for report in reports]
