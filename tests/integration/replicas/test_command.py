"""The table of parameters, the warnings, the user's own rules, and runs that cannot be judged."""

import shutil

import pytest
from parallel_parts import STEPS, mlp, train

from support import ROOT, jobs


def rows_of(*arguments):
    report = jobs.report("replicas", *arguments)
    return report, {row["name"]: row for row in report["replicated"]}


def warned(report, words):
    return [warning for warning in report["warnings"] if words in warning]


def test_a_row_has_the_groups_the_growth_and_the_state(four):
    report, rows = rows_of(four / "noise_crosses_the_reduce_scatter" / "bad")
    assert report["unreplicated"] == ["3.weight", "3.bias", "4.weight"]
    row = rows["2.weight"]
    assert (row["groups"], row["since"], row["synchronised"]) == ([[0, 1], [2, 3]], 0, False)
    assert (row["drifted_state"], row["equal_state"]) == (["exp_avg", "exp_avg_sq"], ["step"])
    assert [gap["step"] for gap in row["gaps"]] == list(range(STEPS))
    assert (rows["4.bias"]["drifted"], rows["4.bias"]["since"], rows["4.bias"]["gaps"]) == (False, None, [])


def test_the_gap_is_the_true_one_within_the_sketch(two):
    models = [mlp(), mlp()]
    for rank, model in enumerate(models):
        train(model, rank)
    _, rows = rows_of(two / "wrapper_is_bypassed" / "bad")
    for (name, a), b in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        assert 0.4 < rows[name]["gaps"][-1]["relative_error"] / ((a - b).norm() / a.norm()).item() < 2


def test_the_majority_names_the_odd_rank(four):
    _, rows = rows_of(four / "a_bit_flips_on_one_rank" / "bad")
    assert {name: row["odd_ranks"] for name, row in rows.items() if row["odd_ranks"]} == {"2.weight": [2]}


def test_what_nothing_synchronises_is_pointed_out_while_it_still_agrees(two, four):
    report, rows = rows_of(four / "both_kinds_by_hand" / "good")
    assert {name for name, row in rows.items() if not row["synchronised"]} == {"down_bias", "norm.weight", "norm.bias"}
    assert warned(report, "Nothing synchronises down_bias, norm.weight and norm.bias")
    for run in (
        two / "wrapper_is_bypassed",
        two / "weight_is_tied_across_stages",
        four / "sharded_over_half_of_the_mesh",
    ):
        assert not warned(jobs.report("replicas", run / "good"), "Nothing synchronises")


def test_drift_from_before_the_recording_is_not_taken_for_sharding(two):
    report = jobs.report("replicas", two / "late")
    assert "missing_sync" in [finding["cause"] for finding in report["findings"]]
    assert {"0.weight", "2.weight"} <= set(report["drifted"])


def test_the_last_rule_that_matches_counts(two):
    run = two / "wrapper_is_bypassed" / "bad"
    assert jobs.report("replicas", run, "--sharded", "*")["verdict"] == "identical"
    assert jobs.report("replicas", run, "--sharded", "*", "--replicated", "2.*")["drifted"] == ["2.weight", "2.bias"]
    assert jobs.report("replicas", run, "--replicated", "2.*", "--sharded", "*.bias")["drifted"] == [
        "0.weight",
        "2.weight",
    ]
    assert jobs.report("replicas", run, "--ignore", "0")["drifted"] == ["2.weight", "2.bias"]


def test_groups_can_be_given(four):
    run = four / "both_kinds_by_hand" / "good"
    report, rows = rows_of(run, "--replicated", "up@0,1/2,3")
    assert (report["drifted"], rows["up"]["groups"]) == (["up", "up_bias"], [[0, 1], [2, 3]])
    assert [finding["cause"] for finding in report["findings"]] == ["random"]
    assert jobs.report("replicas", run, "--replicated", "up@0,2/1,3")["verdict"] == "identical"


def test_a_tie_can_be_given(two):
    report = jobs.report("replicas", two / "stages_start_equal" / "good", "--tied", "0.weight")
    assert (report["drifted"], report["findings"][0]["cause"]) == (["0.weight"], "missing_sync")


def test_a_rule_that_matches_nothing_is_never_a_clean_bill(two):
    report = jobs.report("replicas", two / "wrapper_is_bypassed" / "good", "--replicated", "module.0.weight")
    assert report["verdict"] == "inconclusive"
    assert warned(report, "'module.0.weight' matches no parameter")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--replicated", "a@0,0", "name each rank once"),
        ("--replicated", "a@", "cannot read the groups"),
        ("--replicated", "a@0;1", "slashes between groups"),
        ("--replicated", "@0,1", "lacks a parameter's name"),
        ("--tied", "a,", "embed.weight,head.weight"),
    ],
)
def test_a_bad_rule_is_refused(two, option, value, message):
    done = jobs.run("firstdiff", "replicas", two / "late", option, value)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in " ".join(done.stderr.split())


def test_one_process_has_no_replicas(recorded):
    report = jobs.report("replicas", recorded(train, mlp(), 0))
    assert report["verdict"] == "inconclusive"
    assert warned(report, "trace of one rank")


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_missing_or_cut_rank_is_never_identical(four, tmp_path, kept):
    run = shutil.copytree(four / "a_bit_flips_on_one_rank" / "good", tmp_path / "run")
    file = next(run.glob("process-*"))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    report = jobs.report("replicas", run)
    assert (report["verdict"], report["drifted"]) == ("inconclusive", [])


@pytest.mark.stacks
def test_the_example_with_a_nondeterministic_op(tmp_path):
    example = ROOT / "examples" / "replica_drift.py"
    jobs.record(tmp_path / "run", jobs.python(example, "--noise", "operator", "--steps", 3, ranks=4))
    (finding,) = jobs.report("replicas", tmp_path / "run")["findings"]
    assert (finding["cause"], finding["a"]["op"]) == ("operator", "example::unordered_sum")
