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
    hashes = dict(zip(ids.flatten().tolist(), (token[0] for token in tokens.items), strict=True))
    assert len(set(hashes.values())) == len(hashes)
    columns = zip(ids.flatten().tolist(), positions.flatten().tolist(), mask.flatten().tolist(), strict=True)
    assert tokens.items == [(hashes[id], at, SAMPLED if is_real else PADDING) for id, at, is_real in columns]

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


def token_hashes(recorded):
    run = recorded(lambda: Model(8)(torch.arange(50).view(2, 25)))
    return run, {token[0] for token in read_process(run).one("aten::embedding", module="words").rows.items}


def test_tokens_are_hashed_under_a_key_that_the_trace_does_not_hold(recorded, monkeypatch, tmp_path):
    token_hashes(recorded)  # The hook is found in the usual cache first.
    monkeypatch.delenv("FIRSTDIFF_TOKEN_KEY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "one user"))
    run, own = token_hashes(recorded)
    assert len(own) == 50
    assert token_hashes(recorded)[1] == own
    file = tmp_path / "one user" / "firstdiff" / "token-key"
    assert file.stat().st_mode & 0o077 == 0
    assert file.read_text() not in repr(read_process(run).facts)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    assert not token_hashes(recorded)[1] & own
    monkeypatch.setenv("FIRSTDIFF_TOKEN_KEY", file.read_text())
    assert token_hashes(recorded)[1] == own


def test_tokens_can_be_left_out(recorded, monkeypatch):
    monkeypatch.setenv("FIRSTDIFF_TOKENS", "0")
    process = read_process(recorded(lambda: Model(8)(torch.zeros(2, 5, dtype=torch.long))))
    assert process.find("aten::embedding")
    assert not any(op.rows for op in process.ops)
