"""Megatron-Core's GPT, schedules and optimizers on the CPU: torchrun --nproc-per-node 2 megatron_gpt.py sharded

With DEVICE=cuda they run on GPUs and NCCL instead.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import cuda_on_cpu
import torch
import torch.distributed as dist
from fused_adam import FusedAdam
from harness import STEPS, main, plant, sequences
from torch import Tensor

# Megatron would compile its activations and its dropout.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
DEVICE = os.environ.get("DEVICE", "cpu")
if DEVICE == "cpu":
    cuda_on_cpu.for_megatron()

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

# Without Transformer Engine the router finds this name undefined.
vars(moe_utils).setdefault("te_general_gemm", None)
# The tracker warns when the CPU's generator moves, which here stands for the GPU's.
logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)

BATCH_SIZE, MICRO_BATCHES, LENGTH = 8, 2, 8
CLIP_GRAD = float(os.environ.get("CLIP_GRAD", "1"))


def build(
    dtype: torch.dtype, ddp: dict[str, Any], update: dict[str, Any] | None = None, **layout: Any
) -> tuple[GPTModel, Any, Any]:
    """Returns the model, its wrapper and its optimizer."""
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
    sizes = {key: value for key, value in layout.items() if key.endswith("parallel_size")}
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=16,
        ffn_hidden_size=24,
        num_attention_heads=4,
        use_cpu_initialization=True,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
        **precision,
        **layout,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts),
        vocab_size=32,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    ).to(DEVICE)
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    inner = model if dtype == torch.float32 else Float16Module(config, model)
    wrapper = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **ddp), inner)
    shared = {key: value for key, value in ddp.items() if key in ("use_distributed_optimizer", "overlap_param_gather")}
    settings = OptimizerConfig(lr=1e-2, clip_grad=CLIP_GRAD, initial_loss_scale=256.0, **precision, **shared)
    # Afterwards, since it would look for Transformer Engine.
    vars(settings).update(update or {})
    optimizer = get_megatron_optimizer(settings, [wrapper], use_gloo_process_groups=False)
    config.no_sync_func = wrapper.no_sync if ddp.get("overlap_grad_reduce") else None
    return model, wrapper, optimizer


def _forward(data: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    tokens = next(data)
    positions = torch.arange(LENGTH, device=DEVICE).expand_as(tokens)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    return model(tokens, positions, mask, labels=tokens.roll(-1, 1)), lambda losses: (losses.float().mean(), {})


def train(model: GPTModel, wrapper: Any, optimizer: Any) -> Iterable[Tensor]:
    steps = []
    # In float16 the first step overflows, and is skipped.
    model.config.grad_scale_func = lambda loss: (
        optimizer.scale_loss(loss) * (1e9 if model.config.fp16 and not steps else 1)
    )
    mlp = model.decoder.layers[-1].mlp
    plant(mlp if model.config.num_moe_experts else mlp.linear_fc1, lambda: len(steps))
    # Every layout sees the same sequences in each step.
    data = sequences(STEPS * BATCH_SIZE).view(STEPS * MICRO_BATCHES, -1, LENGTH)
    data = data.chunk(parallel_state.get_data_parallel_world_size(), 1)[parallel_state.get_data_parallel_rank()]
    batches = iter(data.to(DEVICE))
    for _ in range(STEPS):
        wrapper.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=batches,
            model=[wrapper],
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=data.shape[1],
            forward_only=False,
        )
        steps.append(optimizer.step())
    if wrapper.ddp_config.overlap_param_gather:
        wrapper.disable_forward_pre_hook()
    return model.parameters()


SHARDED = {"use_distributed_optimizer": True}
OVERLAPPED = {**SHARDED, "overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 1000}
PRECISION_AWARE = {"use_precision_aware_optimizer": True, "use_precision_aware_optimizer_no_fp8_or_ds_fp8": True}


def masters() -> Iterable[Tensor]:
    return train(*build(torch.bfloat16, {}))


def loss_scaling() -> Iterable[Tensor]:
    return train(*build(torch.float16, {}))


def sharded() -> Iterable[Tensor]:
    return train(*build(torch.bfloat16, SHARDED))


def sharded_float32() -> Iterable[Tensor]:
    return train(*build(torch.float32, SHARDED))


def overlapped() -> Iterable[Tensor]:
    return train(*build(torch.bfloat16, OVERLAPPED))


def precision_aware() -> Iterable[Tensor]:
    fused = {"Adam": FusedAdam, "USING_PYTORCH_OPTIMIZER": False, "is_te_min_version": lambda _: False}
    with mock.patch.multiple("megatron.core.optimizer", **fused):
        return train(*build(torch.bfloat16, SHARDED, PRECISION_AWARE))


def offloaded() -> Iterable[Tensor]:
    """Half of the update is made on the host, with a stream for each direction. It needs DEVICE=cuda."""
    offload = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.5, "overlap_cpu_optimizer_d2h_h2d": True}
    return train(*build(torch.bfloat16, SHARDED, {**PRECISION_AWARE, **offload}))


def split_tensors() -> Iterable[Tensor]:
    return train(*build(torch.bfloat16, {}, tensor_model_parallel_size=2))


def stages() -> Iterable[Tensor]:
    return train(*build(torch.float32, {}, pipeline_model_parallel_size=2))


def chained() -> Iterable[Tensor]:
    """The experts have an optimizer of their own."""
    experts = {"num_moe_experts": 4, "add_bias_linear": False, "moe_token_dispatcher_type": "allgather"}
    return train(*build(torch.bfloat16, SHARDED, expert_model_parallel_size=2, **experts))


def join() -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")


JOBS = (
    masters,
    loss_scaling,
    sharded,
    sharded_float32,
    overlapped,
    precision_aware,
    offloaded,
    split_tensors,
    stages,
    chained,
)

if __name__ == "__main__":
    main(JOBS, __doc__, join)
