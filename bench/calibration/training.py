"""One run: its data, its twin's model, and the training loop."""

import functools
import random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

from . import kernel, library_models, models, rewrite
from .plan import PRETRAINED, TWINS, Job, Run

Batch = tuple[Tensor, Tensor]
DTYPES = {"float64": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16, "autocast": torch.float32}
TEXT = (
    "The ferry left the harbour at six, an hour before the fog came in. Most of the passengers stayed below, where "
    "tea was sold for two pounds a cup. On deck, a surveyor compared her chart with the coast and found that the "
    "lighthouse stood 300 metres east of its mark.\n\nNobody had noticed in forty years, because every pilot steered "
    'by the church instead. "Should we report it?" her assistant asked. She said that they would measure it again on '
    "the way back, and write to the ministry only if both readings agreed. They did, and the reply arrived in March: "
    "the chart was right, and the lighthouse had been moved after the storm of 1953."
)


@functools.cache
def _text_tokens(architecture: str) -> Tensor:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(PRETRAINED[architecture])
    return torch.tensor(tokenizer(TEXT).input_ids)


def batches(job: Job) -> list[Batch]:
    """Inputs and targets for each step. There is something to learn in them, so the loss falls as a real one does."""
    shape, generator = models.Shape.draw(job.shape_seed), torch.Generator().manual_seed(job.seed)
    if job.architecture in PRETRAINED:
        windows = _text_tokens(job.architecture).unfold(0, 17, 1)
        rows = windows[torch.randint(len(windows), (job.steps, 4), generator=generator)]
        targets = rows[..., 1:] if job.architecture == "distilgpt2" else rows[..., 1:] % models.CLASSES
        return [(x.clone(), y.clone()) for x, y in zip(rows[..., :-1], targets, strict=True)]
    if job.architecture in ("convolutional", "vit"):
        patterns = torch.randn(models.CLASSES, 3, 12, 12, generator=generator)
        labels = torch.randint(models.CLASSES, (job.steps, shape.batch), generator=generator)
        images = 0.5 * patterns[labels] + torch.randn(*labels.shape, 3, 12, 12, generator=generator)
        return [(x.to(DTYPES[job.precision], copy=True), y.clone()) for x, y in zip(images, labels, strict=True)]
    # Tokens follow Zipf's law, and half of them are decided by the token before.
    size = (job.steps, shape.batch, shape.length + 1)
    frequencies = 1 / torch.arange(1, shape.vocabulary)
    rows = 1 + frequencies.multinomial(size[0] * size[1] * size[2], True, generator=generator).view(size)
    rows[..., 1::2] = 1 + rows[..., :-1:2] * 7 % (shape.vocabulary - 1)
    inputs, targets = rows[..., :-1], rows[..., 1:]
    if job.architecture == "encoder":
        lengths = torch.randint(shape.length // 2, shape.length + 1, (*size[:2], 1), generator=generator)
        targets = inputs * (torch.arange(shape.length) < lengths)
        inputs = targets.masked_fill((torch.rand(targets.shape, generator=generator) < 0.3) & (targets != 0), 1)
    return [(x.clone(), y.clone()) for x, y in zip(inputs, targets, strict=True)]


@functools.cache
def mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _leaves(module: nn.Module, whole: list[nn.Module], prefix: str = "") -> list[str]:
    """The modules that can hold the kernel. Those in `whole` count as leaves, and dropout is off."""
    names = []
    for name, child in module.named_children():
        if child not in whole and list(child.children()):
            names += _leaves(child, whole, f"{prefix}{name}.")
        elif not isinstance(child, nn.Dropout):
            names.append(prefix + name)
    return names


def _split_projections(model: nn.Module) -> None:
    styles: dict[str, Any] = dict.fromkeys(("query", "key", "value", "gate", "up"), ColwiseParallel)
    styles |= dict.fromkeys(("out", "down"), RowwiseParallel)
    for name, module in list(model.named_modules()):
        if style := styles.get(name.rpartition(".")[2]):
            parallelize_module(module, mesh(), style())


def _build(run: Run) -> tuple[nn.Module, list[str]]:
    """The run's model, and the names that it and the reference have for the module that holds the kernel."""
    job = run.job
    torch.manual_seed(job.seed)
    build = models.build if job.architecture in TWINS["single"] else library_models.build
    model: Any = build(job.architecture, models.Shape.draw(job.shape_seed), run.twin == "kernel")
    model.to(DTYPES[job.precision])
    reference_names: dict[str, list[str]] = {}
    if run.twin == "rewrite":
        model, reference_names = rewrite.port(model)
    # A trace has no modules inside compiled code, so a compiled block is a leaf.
    compiled = list(model.blocks) if run.twin == "inductor" else []
    for block in compiled:
        block.forward = torch.compile(block.forward, dynamic=False, fullgraph=True)
    names = []
    if run.gain:
        leaves = _leaves(model, compiled)
        name = leaves[int(run.gain.position * len(leaves))]
        kernel.plant(model.get_submodule(name))
        names = [name, *reference_names.get(name, [])]
    if run.twin == "tensor_parallel":
        _split_projections(model)
    if run.twin == "fsdp2":
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh())
    return model, names


def _optimizer(job: Job, model: nn.Module) -> torch.optim.Optimizer:
    scale = random.Random(job.seed).choice((0.3, 1.0, 2.0)) * (0.03 if job.architecture in PRETRAINED else 1)
    if job.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), lr=1e-3 * scale, weight_decay=0.1)
    return torch.optim.SGD(model.parameters(), lr=0.03 * scale, momentum=0.9)


def loss_of(run: Run, model: nn.Module, inputs: Tensor, targets: Tensor) -> Any:
    with torch.autocast("cpu", torch.bfloat16, enabled=run.job.precision == "autocast"):
        output = model(inputs)
    logits = models.widen(output if isinstance(output, Tensor) else output.logits).flatten(0, -2)
    return (rewrite.cross_entropy if run.twin == "rewrite" else functional.cross_entropy)(logits, targets.flatten())


def train(run: Run, data: list[Batch]) -> tuple[nn.Module, list[str]]:
    """Returns the trained model, and the names of the module that holds the kernel."""
    kernel.state = kernel.State(run.gain)
    model, names = _build(run)
    optimizer = _optimizer(run.job, model)
    microbatches = (2, 4)[run.job.seed % 2] if run.twin == "accumulation" else 1
    for step, (inputs, targets) in enumerate(data):
        kernel.state.step = step
        if run.twin == "fsdp2":
            inputs, targets = (x.chunk(dist.get_world_size())[dist.get_rank()] for x in (inputs, targets))
        for piece in zip(inputs.chunk(microbatches), targets.chunk(microbatches), strict=True):
            loss = loss_of(run, model, *piece)
            (loss / microbatches if microbatches > 1 else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, names
