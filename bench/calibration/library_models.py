"""Models from transformers: two pretrained ones, and small ones of architectures that set no threshold."""

from typing import Any

from torch import nn

from .models import CLASSES, Shape
from .plan import PRETRAINED


def _pretrained(architecture: str, attention: str) -> Any:
    import transformers

    if architecture == "distilgpt2":
        kind: Any = transformers.AutoModelForCausalLM
        settings: dict[str, Any] = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
    else:
        kind = transformers.AutoModelForTokenClassification
        settings = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0, "num_labels": CLASSES}
    return kind.from_pretrained(PRETRAINED[architecture], attn_implementation=attention, **settings)


def _small(architecture: str, shape: Shape, attention: str) -> Any:
    import transformers

    width, layers, heads = shape.width, shape.layers, shape.heads
    sizes = {"hidden_size": width, "num_hidden_layers": layers}
    blocks = {**sizes, "num_attention_heads": heads, "intermediate_size": 2 * width}
    text = {"vocab_size": shape.vocabulary, "use_cache": False}
    halves = {"layers": 2, "attention_heads": heads, "ffn_dim": 2 * width}
    kinds: dict[str, tuple[Any, dict[str, Any]]] = {
        "vit": (
            transformers.AutoModelForImageClassification,
            {**blocks, "image_size": 12, "patch_size": 4, "num_labels": CLASSES},
        ),
        "bart": (
            transformers.AutoModelForSeq2SeqLM,
            {**text, "d_model": width, "dropout": 0.0}
            | {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()},
        ),
        "olmoe": (
            transformers.AutoModelForCausalLM,
            {**blocks, **text, "num_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 0},
        ),
        "mamba": (transformers.AutoModelForCausalLM, {**sizes, **text, "num_hidden_layers": 2, "state_size": 4}),
    }
    kind, settings = kinds[architecture]
    return kind.from_config(transformers.AutoConfig.for_model(architecture, **settings), attn_implementation=attention)


def build(architecture: str, shape: Shape, other_kernel: bool) -> nn.Module:
    attention = "sdpa" if other_kernel else "eager"
    is_pretrained = architecture in PRETRAINED
    model: nn.Module = _pretrained(architecture, attention) if is_pretrained else _small(architecture, shape, attention)
    return model.train()
