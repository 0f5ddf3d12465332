"""A Llama under Trainer, with accumulation and padding. It runs on transformers 4.45 and on 5."""

import sys

import torch

# Their installed versions are too new for the old transformers, which imports them if it finds them.
sys.modules.update(datasets=None, peft=None, deepspeed=None)

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments  # noqa: E402

chance = torch.Generator().manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes))
# The two versions initialise in other orders.
for _, parameter in sorted(model.named_parameters()):
    parameter.data.copy_(torch.randn(parameter.shape, generator=chance) * 0.1 + (parameter.ndim == 1))


def sample(length):
    tokens, is_real = torch.randint(64, (16,), generator=chance), torch.arange(16) < length
    return {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.masked_fill(~is_real, -100)}


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


lengths = [16, 5, 4, 7] if sys.argv[2] == "uneven" else [16, 9, 11, 14]
arguments = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=2,
    optim="adamw_torch",
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
InOrder(model, arguments, train_dataset=[sample(length) for length in lengths * 2]).train()
