"""The tokens of a pass, and the summaries of their rows."""

import pytest
import torch
from torch import nn

from support.trace_reader import mix, read_process

PADDING, SAMPLED = 1, 2


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.places, self.words, self.head = nn.Embedding(600, width), nn.Embedding(50, width), nn.Linear(width, 50)

    def forward(self, ids, *_):
        return self.head(self.places(torch.arange(ids.shape[1])) + self.words(ids))


def rows_of(process, module):
    return next(op.rows for op in process.find(kind="mark", module=module) if op.rows)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 700), (torch.bfloat16, 261), (torch.float16, 7), (torch.float64, 256)]
)
def test_a_row_is_what_the_format_says(recorded, dtype, width):
    torch.manual_seed(0)
    model, ids = Model(width).to(dtype), torch.randint(50, (2, 5))
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    process = read_process(recorded(lambda: model(ids, mask, positions)))
    tokens = process.one("aten::embedding", module="words").rows
    assert (tokens.kind, tokens.width, tokens.columns, tokens.flags) == (1, 50, 5, 3)
    columns = zip(ids.flatten().tolist(), positions.flatten().tolist(), mask.flatten().tolist(), strict=True)
    assert tokens.items == [(mix(0, id) % 2**32, at, SAMPLED if is_real else PADDING) for id, at, is_real in columns]

    values = model.words(ids)[mask.bool()].double()
    signs = torch.tensor([1 - 2 * ((mix(1, i % 256) ^ mix(2, i // 256)) >> 63) for i in range(width)])
    lanes = [(values * signs)[:, lane::4].sum(1) for lane in range(4)]
    expected = torch.stack([*lanes, values.norm(dim=1), values.sum(1)], 1)
    assert torch.allclose(torch.tensor(rows_of(process, "words").items).double(), expected, atol=1e-4)


def test_a_large_batch_has_all_logits_and_a_sample_of_the_rest(recorded):
    torch.manual_seed(0)
    model, ids = Model(8), torch.randint(50, (4, 500))
    process = read_process(recorded(lambda: model(ids)))
    assert 16 < len(rows_of(process, "words").items) <= 64
    assert len(rows_of(process, "head").items) == 2000
    assert rows_of(process, "").kind == 4


def test_tokens_can_be_left_out(recorded, monkeypatch):
    monkeypatch.setenv("FIRSTDIFF_TOKENS", "0")
    process = read_process(recorded(lambda: Model(8)(torch.zeros(2, 5, dtype=torch.long))))
    assert process.find("aten::embedding")
    assert not any(op.rows for op in process.ops)
