"""served_rollouts.py [FAULT]: SGLang samples in a process of its own, and a small Llama of transformers trains on that.

FAULT is `temperature`, `mask` or `stale`. docs/reference/tested.md says what to install.
"""

import sys
import tempfile

import sglang_on_cpu  # noqa: F401

# isort: split
import sglang
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

TEMPERATURE = 0.7
STALE = "model.layers.1.self_attn.k_proj.weight"
CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.1,
    eos_token_id=None,
)


def prompts_of(step):
    """Two samples of each question, behind one system prompt. The server's prefix cache computes each only once."""
    system = list(range(10, 16))
    questions = [torch.randint(1, 256, (length + step,)).tolist() for length in (3, 7, 4)]
    return [system + question for question in questions for _ in range(2)]


def train_on(model, optimizer, texts, fault):
    ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones(len(text)).long() for text in texts], batch_first=True, padding_side="left")
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    seen = torch.ones_like(mask) if fault == "mask" else mask
    logits = model(input_ids=ids, attention_mask=seen, position_ids=positions, use_cache=False).logits
    scores = (logits[:, :-1].float() / TEMPERATURE).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    rewards = (ids[:, -1] % 2).float() - 0.5
    (-(scores[:, -4:].sum(1) * rewards).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()


def main(folder, fault=None):
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).to(torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)
    first = {STALE: model.state_dict()[STALE].clone()} if fault == "stale" else {}
    model.save_pretrained(folder)
    server = sglang.Engine(
        model_path=folder,
        device="cpu",
        attention_backend="torch_native",
        grammar_backend="none",
        skip_tokenizer_init=True,
        disable_overlap_schedule=True,
        max_total_tokens=1024,
        context_length=64,
        random_seed=0,
    )
    for step in range(2):
        if step:
            model.save_pretrained(f"{folder}/{step}", state_dict=model.state_dict() | first)
            server.update_weights_from_disk(f"{folder}/{step}")
        prompts = prompts_of(step)
        temperature = 1.0 if fault == "temperature" else TEMPERATURE
        settings = [{"temperature": temperature, "max_new_tokens": 4 + row % 4} for row in range(len(prompts))]
        answers = [server.generate(input_ids=prompts[:1], sampling_params=settings[:1])[0]]
        answers += server.generate(input_ids=prompts[1:], sampling_params=settings[1:])
        texts = [prompt + answer["output_ids"] for prompt, answer in zip(prompts, answers, strict=True)]
        train_on(model, optimizer, texts, fault)
    server.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, *sys.argv[1:])
