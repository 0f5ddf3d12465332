"""Small real models, each with a function that gives its loss on a random batch."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def mlp():
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3))
    return model, lambda: functional.cross_entropy(model(torch.randn(5, 6)), torch.randint(3, (5,)))


def transformer():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    mask = model.generate_square_subsequent_mask(5)
    return model, lambda: model(torch.randn(2, 6, 8), torch.randn(2, 5, 8), tgt_mask=mask).square().mean()


def convolution():
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2), nn.InstanceNorm2d(4, track_running_stats=True), nn.RReLU()),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(2, 4), nn.SiLU(inplace=True), nn.Dropout2d()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 2))),
    )
    return model, lambda: functional.mse_loss(model(torch.randn(2, 3, 8, 8)), torch.randn(2, 2))


def recurrent():
    model = nn.ModuleList([nn.LSTM(4, 6, 2, dropout=0.1, bidirectional=True), nn.GRU(12, 5)])

    def loss():
        sequence, _ = model[0](torch.randn(7, 2, 4))
        packed, _ = model[1](nn.utils.rnn.pack_padded_sequence(sequence, [7, 4]))
        scores = nn.utils.rnn.pad_packed_sequence(packed)[0].log_softmax(-1)
        return functional.ctc_loss(scores, torch.randint(1, 5, (2, 2)), [7, 4], [2, 1])

    return model, loss


def embedding(sparse=False):
    model = nn.ModuleList([nn.Embedding(20, 6, max_norm=1.0, sparse=sparse), nn.EmbeddingBag(20, 6, sparse=sparse)])

    def loss():
        ids = torch.randint(20, (3, 4))
        vectors = model[0](ids).sum(1) * model[1](ids)
        vectors[torch.tensor([True, False, True])] = 0.5
        return vectors.topk(2).values.sum() + vectors[:, [1, 3]].sum()

    return model, loss


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))

    def loss():
        ids = torch.randint(32, (2, 6))
        return model(ids, labels=ids).loss

    return model, loss


def checkpointed(**options):
    model, _ = mlp()
    return model, lambda: checkpoint(model, torch.randn(5, 6, requires_grad=True), **options).sum()


def selectively_checkpointed():
    def policy(_context, op, *_args, **_kwargs):
        return CheckpointPolicy.MUST_SAVE if op == torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpointed(use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))


def autocast(workload):
    model, loss = workload()
    return model, torch.autocast("cpu", torch.bfloat16)(loss)


def train(workload=mlp, make_optimizer=torch.optim.AdamW, steps=2, scaled=False):
    torch.manual_seed(0)
    model, loss = workload()
    optimizer = make_optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)

    def backward():
        optimizer.zero_grad()
        value = scaler.scale(loss())
        value.backward()
        return value

    for _ in range(steps):
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(backward)
        else:
            backward()
            scaler.step(optimizer)
            scaler.update()
    return model, optimizer
