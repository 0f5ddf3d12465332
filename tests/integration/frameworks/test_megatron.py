"""Megatron-Core: its masters and their slices under the model's own names, its groups, its layouts and its tracker."""

import pytest
from launches import each
from test_flat_buffers import marks, whole

import firstdiff
from support import jobs

pytestmark = pytest.mark.stacks


@each(["masters", "sharded", "sharded_float32", "overlapped", "split_tensors", "stages", "chained"])
def test_gradients_and_state_have_the_parameters_names(runs_of, job):
    roles = ("parameter", "gradient", "optimizer state")
    parameters, gradients, state = (marks(runs_of(job) / "clean", 1, role) for role in roles)
    assert "embedding.word_embeddings.weight" in parameters
    assert gradients.keys() == parameters.keys()
    kinds = ["step", "exp_avg", "exp_avg_sq"] + ["master"] * (job not in ("sharded_float32", "stages"))
    assert state.keys() == {f"{name}.{kind}" for name in parameters for kind in kinds}


def test_decoupled_gradients_are_those_that_masters_get(runs_of):
    decoupled, usual = (marks(runs_of(job) / "clean", 0, "gradient") for job in ("precision_aware", "sharded"))
    assert decoupled == usual != {}
    state = marks(runs_of("precision_aware") / "clean", 1, "optimizer state")
    assert state.keys() == {f"{name}.{kind}" for name in usual for kind in ("master_param", "exp_avg", "exp_avg_sq")}


@each(["sharded", "overlapped"])
def test_the_slices_add_up_to_what_one_optimizer_holds(runs_of, job):
    for role in ("initial optimizer state", "initial parameter"):
        held, sliced = (marks(runs_of(each) / "clean", 0, role) for each in ("masters", job))
        assert held.keys() == sliced.keys() != set()
        for name, parts in held.items():
            size = parts[0][1]
            assert whole(sliced[name], size) == whole(parts, size), name


def test_overlapping_the_gather_changes_nothing(runs_of):
    clean = runs_of("sharded") / "clean"
    assert firstdiff.diff(clean, runs_of("overlapped") / "clean").verdict == "identical"
    report = firstdiff.diff(clean, runs_of("overlapped") / "forward")
    assert [(finding.step, finding.module) for finding in report.findings] == [(2, "decoder.layers.1.mlp.linear_fc1")]


@pytest.mark.parametrize(
    ("job", "name", "reason"),
    [
        ("masters", "decoder.layers.0.mlp.linear_fc1.weight", "data-parallel group"),
        ("split_tensors", "decoder.final_layernorm.weight", "tensor_model_parallel"),
        ("stages", "output_layer.weight", "tied"),
        ("chained", "decoder.layers.0.mlp.router.weight", "data-parallel group"),
    ],
)
def test_its_groups_say_who_must_agree(runs_of, job, name, reason):
    rows = {row["name"]: row for row in jobs.report("replicas", runs_of(job) / "clean")["replicated"]}
    assert reason in rows[name]["reason"]
    assert not any("local_experts" in each for each in rows)
    assert ("decoder.layers.0.mlp.linear_fc1.weight" in rows) == (job == "masters")


@pytest.mark.parametrize("other", ["sharded", "tensor"])
def test_data_parallelism_against_another_layout(other_runs, other):
    runs = other_runs("megatron")
    report = firstdiff.diff(runs / "data", runs / other)
    assert report.verdict == "identical", str(report)


def test_a_fault_under_tensor_parallelism_is_placed(other_runs):
    runs = other_runs("megatron")
    first = firstdiff.diff(runs / "data", runs / "tensor_faulty").findings[0]
    assert (first.step, first.module) == (2, "decoder.layers.1.mlp.linear_fc1")


@pytest.mark.parametrize(("name", "says"), [("other_seed", "2724"), ("extra_draw", "torch.rand(3)")])
def test_a_stream_of_the_tracker_is_followed_through_its_swaps(other_runs, name, says):
    runs = other_runs("megatron")
    report = firstdiff.diff(runs / "tracker", runs / name)
    assert [(finding.cause, finding.step) for finding in report.findings] == [("random", 0)], str(report)
    assert "attention_dropout" in report.findings[0].module
    assert says in str(report)
