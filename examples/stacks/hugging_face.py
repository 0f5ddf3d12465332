"""Transformers' Trainer, and a loop under Accelerate, with a Llama built from a config.

accelerate launch --multi_gpu --num_processes 2 hugging_face.py trainer
"""

import tempfile
from collections.abc import Iterable

import torch
import transformers
from accelerate import Accelerator, PartialState
from harness import CONFIG, STEPS, adam, main, plant, sequences
from torch import Tensor
from torch.utils.data import DataLoader

MICRO_BATCHES = 2


def llama() -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=CONFIG.vocabulary,
        hidden_size=CONFIG.width,
        intermediate_size=CONFIG.hidden,
        num_hidden_layers=CONFIG.layers,
        num_attention_heads=2,
        attention_dropout=CONFIG.dropout,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config)


def _samples() -> list[dict[str, Tensor]]:
    count = 2 * MICRO_BATCHES * STEPS * PartialState().num_processes
    return [{"input_ids": tokens, "labels": tokens} for tokens in sequences(count)]


def trainer() -> Iterable[Tensor]:
    model = llama()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=MICRO_BATCHES,
            learning_rate=1e-2,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="no",
            disable_tqdm=True,
        )
        fitting = transformers.Trainer(model, arguments, train_dataset=_samples(), eval_dataset=_samples()[:4])
        # Evaluation after the step before would meet the fault first.
        plant(model.model.layers[1].mlp.up_proj, lambda: fitting.state.global_step if model.training else -1)
        fitting.train()
    return model.parameters()


def accelerate() -> Iterable[Tensor]:
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    model = llama()
    optimizer = adam(model, model.model.layers[1].mlp.up_proj)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(_samples(), 2, shuffle=True))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return model.parameters()


def join() -> None:
    PartialState(cpu=True)


JOBS = (trainer, accelerate)

if __name__ == "__main__":
    main(JOBS, __doc__, join)
