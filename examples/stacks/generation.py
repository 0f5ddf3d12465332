"""Inference with no optimizer: python generation.py cached

The fault strikes at the third new token.
"""

from collections.abc import Iterable

import torch
from harness import STEPS, main, plant, sequences
from hugging_face import llama
from torch import Tensor


def _generate(use_cache: bool) -> Iterable[Tensor]:
    model, prompts, calls = llama().eval(), sequences(2), []
    model.register_forward_hook(lambda *_: calls.append(1))
    plant(model.model.layers[1].mlp.up_proj, lambda: len(calls))
    result = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        use_cache=use_cache,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return result.sequences, *result.logits


def cached() -> Iterable[Tensor]:
    return _generate(use_cache=True)


def uncached() -> Iterable[Tensor]:
    return _generate(use_cache=False)


JOBS = (cached, uncached)

if __name__ == "__main__":
    main(JOBS, __doc__)
