"""What needs no second rank: bad arguments, and jobs with no replicas."""

import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import firstdiff
from firstdiff._fingerprint import digests


def job():
    model = torch.nn.Linear(3, 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": 0}, "whole number from 1"),
        ({"every": 1.5}, "whole number from 1"),
        ({"on_drift": "fix"}, "'raise', 'warn' or 'repair'"),
        ({"timeout": float("nan")}, "no number of seconds"),
        ({"replicas": ["weight"]}, "pass a dict"),
        ({"replicas": {"weight": [[0, 1], [1, 2]]}}, "name no rank twice"),
        ({"replicas": {"weight": [0, 1]}}, r"such as \[\[0, 1\]"),
        ({"tied": ["embed", "head"]}, "no list of ties"),
        ({"group": 3}, "pass a process group"),
    ],
)
def test_the_guard_refuses_bad_options(options, words):
    with pytest.raises(firstdiff.Error, match=words):
        firstdiff.ReplicaGuard(*job(), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bucket_bytes": 0}, "no size"),
        ({"partial": "*", "skip": ["bias"]}, "bias: matched by more than one"),
        ({"replicated": [torch.zeros(1)]}, "a Tensor is no pattern"),
    ],
)
def test_the_sync_refuses_bad_options(options, words):
    with pytest.raises(firstdiff.Error, match=words):
        firstdiff.keep_replicas_equal(*job(), **options)


@pytest.mark.parametrize("attach", [firstdiff.ReplicaGuard, firstdiff.keep_replicas_equal])
def test_with_no_process_group_they_do_nothing_and_keep_nothing_alive(attach):
    model, optimizer = job()
    with pytest.raises(firstdiff.Error, match="the model is a SGD"):
        attach(optimizer, model)
    attach(model, optimizer)
    expected = model.bias.detach() - 0.1
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert torch.equal(model.bias, expected)
    reference = weakref.ref(model)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert reference() is None


def test_the_error_crosses_processes():
    drift = firstdiff.Drift("weight", None, (0, 1), 0, (1,), ("host",), False, "a reason")
    copy = pickle.loads(pickle.dumps(firstdiff.ReplicaDriftError("they differ", [drift])))
    assert (str(copy), copy.drifts) == ("they differ", [drift])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 40), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool]),
)
def test_quick_digests_are_the_fingerprint_s(shape, dtype):
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    tensors = [tensor, tensor.transpose(0, -1), tensor.conj(), tensor.flatten()[1:]]
    assert digests(tensors) == [firstdiff.fingerprint(each).digest for each in tensors]


def test_freed_memory_is_not_read():
    tensor = torch.ones(100)[50:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(firstdiff.Error, match="freed"):
        digests([tensor])
