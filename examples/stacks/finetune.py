"""The job of docs/guides/tutorial.md: it fine-tunes a checkpoint, and its loss changes from Transformers 4 to 5."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

if not Path("checkpoint").exists():
    # A stand-in for a published model. Most are stored in bfloat16.
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained("checkpoint")

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("checkpoint").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
tokens = torch.randint(64, (4, 16), generator=torch.Generator().manual_seed(1))
for _ in range(20):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"final loss {loss.item():.4f}")
