"""ReplicaGuard on four real ranks. scripts/guard_cases.py has the jobs."""

import socket

import pytest

SILENT = [[]] * 4
ALL_SIX = {"0.weight", "0.bias", "1.weight", "1.bias", "3.weight", "3.bias"}


def alike(results):
    assert results[1:] == results[:-1]
    return results[0]


def drifts_of(outcome):
    return {(drift["name"], drift["state"], *drift["odd_ranks"]) for drift in outcome["drifts"]}


def test_the_majority_names_the_odd_rank_and_its_host_on_every_rank(results_of_case):
    outcome = alike(results_of_case("faulty_rank"))
    assert outcome["message"].splitlines()[:4] == [
        "replicas differ after step 2, in 1 parameter",
        f"  rank 2 on host {socket.gethostname()} differs from the majority, ranks 0, 1, 3",
        "    parameters: 3.weight",
        "    why they must agree: DDP replicates them",
    ]


def test_a_healthy_job_with_accumulation_is_left_as_it_is(results_of_case):
    assert all(plain == guarded for plain, guarded in results_of_case("healthy"))
    assert results_of_case("healthy", "warned") == SILENT


@pytest.mark.parametrize(
    ("case", "when", "drifts"),
    [
        ("every_third_step", "after steps 3 to 5", {("0.bias", None, 0)}),
        ("plain_beside_dtensors", "after step 1", {("0.weight", None, 1)}),
        ("unreduced_norm", "after step 0", {("norm.weight", None, 1, 2, 3), ("norm.bias", None, 1, 2, 3)}),
        ("different_seeds_by_hand", "after step 0", {(n, None, 1, 2, 3) for n in ALL_SIX - {"1.weight", "1.bias"}}),
        ("zero_redundancy", "after step 2", {("1.weight", None, 3)}),
        ("zero_by_hand", "after step 2", {("0.weight", None, 1)}),
        ("two_optimizers", "after step 2", {("3.weight", None, 1), ("3.weight", "row_var", 1)}),
        ("resumed", "after step 3", {("0.weight", None, 3)}),
        ("compiled_step", "after step 2", {("0.weight", None, 2)}),
    ],
)
def test_a_drift_is_found_when_and_where_it_was_planted(results_of_case, case, when, drifts):
    outcome = alike(results_of_case(case))
    assert f"replicas differ {when}," in outcome["message"]
    assert drifts_of(outcome) == drifts
    assert results_of_case(case, "warned") == SILENT


def test_a_warning_comes_once_and_changes_nothing(results_of_case):
    (warning,) = alike(results_of_case("warned", "warned"))
    assert "after step 1" in warning
    *healthy, odd = results_of_case("warned")
    assert alike(healthy) != odd


def test_repair_restores_parameters_and_state_even_on_rank_0(results_of_case):
    clean, repaired = alike(results_of_case("repaired"))
    assert repaired == clean
    assert "repaired from rank 1" in alike(results_of_case("repaired", "warned"))[0]


def test_of_two_replicas_the_finite_one_wins(results_of_case):
    assert alike(results_of_case("hybrid_sharding_with_nan")) == [[2], True]


def test_shards_that_start_as_zeros_are_neither_reported_nor_repaired(results_of_case):
    assert all(plain == guarded for plain, guarded in results_of_case("shards_that_start_equal"))
    assert results_of_case("shards_that_start_equal", "warned") == SILENT


def test_what_may_be_shards_is_not_repaired(results_of_case):
    assert results_of_case("doubtful_experts") == [declared for declared, _ in results_of_case("declared_experts")]
    (warning,) = alike(results_of_case("doubtful_experts", "warned"))
    assert "not repaired until you name their replicas" in warning


def test_the_user_or_megatron_can_say_what_is_a_shard(results_of_case):
    assert all(
        declared == marked and "message" not in marked for declared, marked in results_of_case("declared_experts")
    )
    assert len({declared["experts"] for declared, _ in results_of_case("declared_experts")}) == 4


def test_the_user_can_name_the_groups(results_of_case):
    results = results_of_case("declared_pairs")
    assert alike(results[:2]) != alike(results[2:])
    assert "no parameter is called 'absent'" in results_of_case("declared_pairs", "warned")[0][0]


def test_stages_from_one_seed_are_no_replicas_but_their_tied_weight_is(results_of_case):
    reduced, forgotten = alike(results_of_case("tied_stages"))
    assert reduced == {}
    assert drifts_of(forgotten) == {("head.weight", state, 3) for state in (None, "exp_avg", "exp_avg_sq")}


def test_a_step_that_one_rank_skips_is_a_drift_and_no_hang(results_of_case):
    together, alone = alike(results_of_case("skipped_steps"))
    assert together == {}
    assert "after step 2" in alone["message"]
    assert {("0.bias", None, 1), ("0.bias", "step", 1)} <= drifts_of(alone)


def test_ranks_meet_again_after_one_has_missed_a_check(results_of_case):
    assert {(name, None, 2) for name in ALL_SIX} <= drifts_of(alike(results_of_case("rank_that_misses_a_step")))
    assert results_of_case("rank_that_misses_a_step", "warned")[0] == [
        "step 1 goes unchecked: a rank did not come in 3 s"
    ]


def test_uneven_inputs_under_join(results_of_case):
    assert results_of_case("joined") == [0] * 4
    assert results_of_case("joined", "warned") == SILENT


def test_a_guard_of_some_ranks(results_of_case):
    results = results_of_case("only_some_ranks_train")
    assert results[::2] == [{}, {}]
    assert drifts_of(alike(results[1::2])) == {("0.bias", None, 3)}


def test_a_mixed_checkpoint_is_refused_by_save_and_async_save(results_of_case):
    for outcome in alike(results_of_case("checkpoint_refused")):
        assert not outcome["is_written"]
        assert drifts_of(outcome) == {(name, None, 0) for name in ALL_SIX}


def test_a_checkpoint_is_repaired_first(results_of_case):
    assert alike(results_of_case("checkpoint_repaired")) == [{"is_clean": True, "is_written": True}] * 2


@pytest.mark.parametrize(("case", "words"), [("checkpoint_warned", "will mix"), ("checkpoint_of_a_copy", "may mix")])
def test_a_mixed_checkpoint_is_never_written_silently(results_of_case, case, words):
    assert alike(results_of_case(case)) == {"is_clean": False, "is_written": True}
    assert words in results_of_case(case, "warned")[0][-1]


def test_torch_save_is_refused_whether_all_ranks_save_or_one(results_of_case):
    everyone, alone = zip(*results_of_case("torch_save_refused"), strict=True)
    assert (drifts_of(alike(everyone)), everyone[0]["file"]) == ({("0.weight", None, 0)}, None)
    assert (drifts_of(alone[0]), alone[0]["file"]) == ({("0.weight", None, 3)}, None)
    assert alike(alone[1:]) == {"file": None}


def test_torch_save_on_all_ranks_is_repaired_first(results_of_case):
    (_, clean), *_ = results = results_of_case("torch_save_repaired")
    assert clean["file"]
    assert "repaired from rank 1" in results_of_case("torch_save_repaired", "warned")[0][0]
    assert all(repaired == clean for repaired, _ in results)


def test_a_rank_may_swap_in_other_weights_to_save_them(results_of_case):
    assert all(
        list(outcome) == ["file"] and outcome["file"] for outcome in results_of_case("torch_save_of_other_weights")[0]
    )
    (warning,), *others = results_of_case("torch_save_of_other_weights", "warned")
    assert "goes unchecked" in warning
    assert others == SILENT[1:]


def test_local_sgd_is_checked_in_its_warmup_and_after_each_average(results_of_case):
    healthy, early, late = alike(results_of_case("local_sgd"))
    assert healthy == {}
    assert "after step 1," in early["message"]
    assert "after steps 3 to 4," in late["message"]
    assert drifts_of(early) == drifts_of(late) == {("0.bias", None, 1)}


def test_a_recording_sees_no_guard_and_holds_the_step_that_drifted(results_of_case):
    assert results_of_case("recorded")[0] == [["identical", 3], ["diverged", 2]]


def test_a_master_copy_that_drifts_has_its_parameters_name(results_of_case):
    for outcome in results_of_case("master_copies"):
        assert [(drift["name"], drift["state"], drift["odd_ranks"]) for drift in outcome["drifts"]] == [
            ("1.weight", "master", [1])
        ]
        assert "after step 2" in outcome["message"]
