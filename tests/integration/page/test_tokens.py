"""The map of tokens against layers, in a real browser."""

import torch
from torch import nn

from .test_page import chart, tip_after


def sample_and_train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 16), nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 30))
    tokens = torch.arange(12)[None]
    with torch.no_grad():
        torch.multinomial(model.eval()(tokens)[:, -1].softmax(-1), 1)
    model.train()(tokens).log_softmax(-1).mean().backward()


def test_the_map_shows_the_layer_at_which_tokens_part(recorded, visit, write):
    page = visit(write("--html", "rollouts", recorded(sample_and_train)))
    cells = chart(page, "Tokens against layers")
    before = tip_after(cells, "Home", "ArrowRight", "ArrowDown")
    assert before == {"title": "Token 1", "module": "1", "relative error": "equal"}
    assert float(tip_after(cells, "ArrowDown")["relative error"]) > 0.1
    assert float(tip_after(chart(page, "Gap in log-probability"), "End")["gap"]) > 0.01
