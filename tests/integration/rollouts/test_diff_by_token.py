"""Two runs that put the same tokens through one model in other batches."""

import itertools
import random

import context_shards
import pytest
import torch
from policy import VOCABULARY, Policy, positions_of
from test_rollouts import both_dtypes, check_fault
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import firstdiff
from support import jobs


def documents(seed=0):
    draw = random.Random(seed)
    return [torch.tensor(draw.sample(range(1, VOCABULARY), draw.randint(5, 14))) for _ in range(4)]


def alone(model, texts):
    return [model(text[None], torch.ones(1, len(text)).long(), torch.arange(len(text))[None])[0] for text in texts]


def padded(model, texts, side="right", hides=True):
    ids = pad_sequence(texts, batch_first=True, padding_side=side)
    mask = (ids != 0).long()
    logits = model(ids, mask if hides else torch.ones_like(mask), positions_of(mask))
    return [row[real.bool()] for row, real in zip(logits, mask, strict=True)]


def left_padded(model, texts):
    return padded(model, texts, "left")


def halves(model, texts):
    return padded(model, texts[:2]) + padded(model, texts[2:])


def packed(model, texts, separates=True):
    ids, positions = torch.cat(texts)[None], torch.cat([torch.arange(len(text)) for text in texts])[None]
    numbers = (lambda: (positions[0] == 0).cumsum(0)) if separates else None
    return model(ids, torch.ones_like(ids), positions, None, numbers)[0].split([len(text) for text in texts])


def decoded(model, texts):
    def decode(text):
        cache, mask, cuts = {}, torch.ones(1, len(text)).long(), [0, 2, 4, *range(5, len(text) + 1)]
        spans = itertools.pairwise(cuts)
        return torch.cat([model(text[None, a:b], mask[:, :b], torch.arange(a, b)[None], cache)[0] for a, b in spans])

    return [decode(text) for text in texts]


@torch.no_grad()
def infer(batching, dtype=torch.float32, seed=0, **options):
    batching(Policy().to(dtype), documents(seed), **options)


def train(batching, dtype=torch.float32, scale=1.0, **options):
    model = Policy().to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        texts = documents(step)
        logits = torch.cat([part[:-1] for part in batching(model, texts, **options)])
        (F.cross_entropy(logits.float(), torch.cat([text[1:] for text in texts])) * scale).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("seed", range(8))
def test_any_two_batchings_of_any_texts_agree(recorded, seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32, torch.bfloat16])
    runs = [
        recorded(infer, each, dtype, seed)
        for each in draw.sample([alone, padded, left_padded, halves, packed, decoded], 2)
    ]
    report = firstdiff.diff(*runs, tolerance="auto")
    assert report.verdict == "identical", str(report)
    assert report.raw["tokens"]["compared"] == sum(map(len, documents(seed)))


@both_dtypes
@pytest.mark.parametrize("batching", [packed, left_padded, halves])
def test_training_in_other_batches_agrees(recorded, batching, dtype):
    report = firstdiff.diff(recorded(train, padded, dtype), recorded(train, batching, dtype), tolerance="auto")
    assert report.verdict == "identical", str(report)
    assert not report.raw.get("boundaries", {}).get("by_magnitude")


@both_dtypes
@pytest.mark.parametrize("job", [infer, train])
def test_packed_documents_that_see_each_other(recorded, job, dtype):
    runs = recorded(job, padded, dtype), recorded(job, packed, dtype, separates=False)
    check_fault(firstdiff.diff(*runs, tolerance="auto"), "Run B attends to .* more tokens", "blocks.0")
    check_fault(firstdiff.diff(*runs[::-1]), "Run A attends to .* more tokens", "blocks.0")


@pytest.mark.parametrize("tolerance", ["auto", 1e-5])
def test_padding_that_is_not_hidden(recorded, tolerance):
    reference = recorded(infer, alone)
    assert firstdiff.diff(reference, recorded(infer, left_padded), tolerance=tolerance).verdict == "identical"
    report = firstdiff.diff(reference, recorded(infer, padded, side="left", hides=False), tolerance=tolerance)
    check_fault(report, "a mask is missing", "blocks.0")


def test_context_shards_are_lined_up_with_the_whole_text(recorded, tmp_path):
    done = jobs.run(*jobs.python(context_shards.__file__, tmp_path, ranks=2))
    assert done.returncode == 0, done.stderr
    whole = recorded(torch.no_grad()(lambda: padded(Policy(), list(context_shards.texts()))))
    report = firstdiff.diff(whole, tmp_path / "right")
    assert (report.verdict, report.raw["tokens"]["compared"]) == ("identical", 32), str(report)
    check_fault(firstdiff.diff(whole, tmp_path / "restarted"), "position")


def test_tokens_that_agree_do_not_clear_the_loss(recorded):
    report = firstdiff.diff(recorded(train, padded), recorded(train, packed, scale=1.01), tolerance="auto")
    assert report.verdict == "diverged"


def test_tokens_under_another_key_are_not_taken_for_other_text(recorded, monkeypatch):
    first = recorded(infer, padded)
    monkeypatch.setenv("FIRSTDIFF_TOKEN_KEY", "that of another machine")
    assert firstdiff.diff(first, recorded(infer, padded), tolerance="auto").verdict == "identical"
    report = firstdiff.diff(first, recorded(infer, packed), tolerance="auto")
    assert report.verdict == "inconclusive", str(report)
    assert "FIRSTDIFF_TOKEN_KEY" in str(report)


def test_other_texts_are_not_lined_up(recorded):
    report = firstdiff.diff(recorded(infer, padded), recorded(infer, packed, seed=1), tolerance="auto")
    assert report.verdict != "identical"
    assert "tokens" not in report.raw
