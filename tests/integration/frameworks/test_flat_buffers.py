"""FSDP1 and ZeRO keep parameters in flat buffers, and the trace must still have each under its own name."""

import itertools
import math
from collections import Counter

import pytest
import torch
from harness import Model
from hypothesis import given, settings
from hypothesis import strategies as st
from launches import each

import firstdiff
from firstdiff._adapters.layout import Span, cut
from support import jobs

FLOAT32 = [
    "fsdp1",
    "fsdp1_original_parameters",
    "stage1",
    "stage2",
    "stage2_offload",
    "stage3",
    "stage3_offload",
    "stage3_init",
]


def marks(run, step, role):
    """By name: the digest and the number of elements of what each rank has."""
    found = {}
    for op in jobs.report("show", run, "--all", "--step", step)["ops"]:
        if op["role"] == role:
            (tensor,) = op["inputs"]
            found.setdefault(op["op"], {})[op["rank"]] = int(tensor["digest"], 16), math.prod(tensor["shape"])
    return found


def whole(parts, size):
    """The digest of a tensor that the ranks either all hold, or share out."""
    if all(count == size for _, count in parts.values()):
        (digest,) = {digest for digest, _ in parts.values()}
        return digest
    assert sum(count for _, count in parts.values()) == size
    return sum(digest for digest, _ in parts.values()) % 2**64


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 7), max_size=3), st.lists(st.floats(0, 1), max_size=3), st.integers(0, 5))
def test_the_cuts_of_a_tensor_add_up_to_it(shape, fractions, padding):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    buffer = torch.cat([torch.ones(padding), tensor.flatten(), torch.ones(padding)])
    edges = sorted({0, tensor.numel(), *(int(fraction * tensor.numel()) for fraction in fractions)})
    total = 0
    for first, end in itertools.pairwise(edges):
        part, place = cut(buffer, Span(tuple(shape), first, end - first, padding + first))
        where = {"global_shape": place.global_shape, "global_offset": place.global_offset} if place else {}
        total += firstdiff.fingerprint(part, **where).digest
    assert total % 2**64 == firstdiff.fingerprint(tensor).digest


def test_a_buffer_that_is_swapped_out_has_no_cut():
    assert cut(torch.empty(0), Span((4, 2), 0, 8)) is None


@each(FLOAT32)
def test_the_shards_add_up_to_the_models_own_parameters(runs_of, job):
    found = marks(runs_of(job) / "clean", 0, "initial parameter")
    expected = dict(Model().named_parameters())
    assert found.keys() == expected.keys()
    for name, parameter in expected.items():
        assert whole(found[name], parameter.numel()) == firstdiff.fingerprint(parameter).digest, name


@each([*FLOAT32, "stage0_bfloat16", "stage1_bfloat16", "stage2_bfloat16"])
def test_gradients_and_optimizer_state_cover_each_parameter(runs_of, job):
    gradients, state = (marks(runs_of(job) / "clean", 1, role) for role in ("gradient", "optimizer state"))
    sizes = {name: parameter.numel() for name, parameter in Model().named_parameters()}
    assert gradients.keys() == sizes.keys()
    kinds = Counter(name.rpartition(".")[2] for name in state)
    assert kinds == dict.fromkeys(["step", "exp_avg", "exp_avg_sq"] + ["master"] * job.startswith("stage"), len(sizes))
    for name, size in sizes.items():
        assert whole(gradients[name], size) and whole(state[f"{name}.exp_avg"], size)


@each(["stage1", "stage2", "stage3"])
def test_a_step_ends_once_the_parameters_have_their_masters_values(runs_of, job):
    parameters, state = (marks(runs_of(job) / "clean", 1, role) for role in ("parameter", "optimizer state"))
    for name, parameter in Model().named_parameters():
        assert whole(parameters[name], parameter.numel()) == whole(state[f"{name}.master"], parameter.numel()), name


@each(["stage0_float16", "stage2_float16", "loss_scaling"])
def test_a_step_that_overflows_still_counts(runs_of, job):
    run = runs_of(job) / "clean"
    assert marks(run, 0, "parameter") == marks(run, 0, "initial parameter") != marks(run, 1, "parameter")
    assert (bool(marks(run, 0, "gradient")), bool(marks(run, 1, "gradient"))) == (False, True)


@pytest.mark.stacks
def test_overlap_comm_on_against_off(runs_of):
    off, on = runs_of("stage2"), runs_of("stage2_overlap")
    report = jobs.report("diff", off / "clean", on / "clean")
    assert report["verdict"] == "identical"
    report = jobs.report("diff", off / "clean", on / "backward")
    assert [(f["step"], f["rank"], f["module"]) for f in report["findings"]] == [(2, 1, "blocks.1.mlp.up")]
    assert {"key": "setting.deepspeed.overlap_comm", "a": "False", "b": "True"} in report["other_differences"]


@pytest.mark.stacks
@pytest.mark.parametrize("other", ["stage1", "stage3"])
def test_one_stage_against_another(runs_of, other):
    clean, runs = runs_of("stage2") / "clean", runs_of(other)
    assert firstdiff.diff(clean, runs / "clean").verdict == "identical"
    findings = firstdiff.diff(clean, runs / "backward").findings
    assert [(finding.step, finding.module) for finding in findings] == [(2, "blocks.1.mlp.up")]
