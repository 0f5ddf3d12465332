"""Real Hugging Face models, in which one change has many consequences."""

import torch
import transformers
from scenario import adam, scenario

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "use_cache": False}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS, **settings))


def train(model):
    optimizer = adam(model.train(), lr=1e-3)
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, -4:] = 0
    for tokens in torch.randint(3, 64, (4, 2, 12), generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens, attention_mask=mask).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@scenario("layers.0.self_attn")
def test_eager_attention_against_sdpa(bad):
    train(llama(attn_implementation="sdpa" if bad else "eager"))  # finds: code_path at step 0


@scenario()
def test_gradient_checkpointing(bad):
    model = llama(attention_dropout=0.1)
    if bad:
        model.gradient_checkpointing_enable()
    train(model)


@scenario("float32 against bfloat16")
def test_a_model_in_bfloat16(bad):
    train(llama().to(torch.bfloat16 if bad else torch.float32))  # finds: argument at step 0


@scenario("1e-06 against 0.001")
def test_experts_that_are_routed_otherwise_as_a_consequence(bad):
    config = transformers.MixtralConfig(
        **SIZES, **HEADS, num_local_experts=4, rms_norm_eps=1e-3 if bad else 1e-6, experts_implementation="eager"
    )
    train(transformers.MixtralForCausalLM(config))  # finds: argument at step 0
