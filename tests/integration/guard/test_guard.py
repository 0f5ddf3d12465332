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


def test_the_majority_names_the_odd_rank_and_its_host_on_every_rank(played):
    outcome = alike(played("faulty_rank"))
    assert outcome["message"].splitlines()[:4] == [
        "replicas differ after step 2, in 1 parameter",
        f"  rank 2 on host {socket.gethostname()} differs from the majority, ranks 0, 1, 3",
        "    parameters: 3.weight",
        "    why they must agree: DDP replicates them",
    ]


def test_a_healthy_job_with_accumulation_is_left_as_it_is(played):
    assert all(plain == guarded for plain, guarded in played("healthy"))
    assert played("healthy", "warned") == SILENT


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
def test_a_drift_is_found_when_and_where_it_was_planted(played, case, when, drifts):
    outcome = alike(played(case))
    assert f"replicas differ {when}," in outcome["message"]
    assert drifts_of(outcome) == drifts
    assert played(case, "warned") == SILENT


def test_a_warning_comes_once_and_changes_nothing(played):
    (warning,) = alike(played("warned", "warned"))
    assert "after step 1" in warning
    *healthy, odd = played("warned")
    assert alike(healthy) != odd


def test_repair_restores_parameters_and_state_even_on_rank_0(played):
    clean, repaired = alike(played("repaired"))
    assert repaired == clean
    assert "repaired from rank 1" in alike(played("repaired", "warned"))[0]


def test_of_two_replicas_the_finite_one_wins(played):
    assert alike(played("hybrid_sharding_with_nan")) == [[2], True]


def test_shards_that_start_as_zeros_are_neither_reported_nor_repaired(played):
    assert all(plain == guarded for plain, guarded in played("shards_that_start_equal"))
    assert played("shards_that_start_equal", "warned") == SILENT


def test_what_may_be_shards_is_not_repaired(played):
    assert played("doubtful_experts") == [declared for declared, _ in played("declared_experts")]
    (warning,) = alike(played("doubtful_experts", "warned"))
    assert "not repaired until you name their replicas" in warning


def test_the_user_or_megatron_can_say_what_is_a_shard(played):
    assert all(declared == marked and "message" not in marked for declared, marked in played("declared_experts"))
    assert len({declared["experts"] for declared, _ in played("declared_experts")}) == 4


def test_the_user_can_name_the_groups(played):
    results = played("declared_pairs")
    assert alike(results[:2]) != alike(results[2:])
    assert "no parameter is called 'absent'" in played("declared_pairs", "warned")[0][0]


def test_stages_from_one_seed_are_no_replicas_but_their_tied_weight_is(played):
    reduced, forgotten = alike(played("tied_stages"))
    assert reduced == {}
    assert drifts_of(forgotten) == {("head.weight", state, 3) for state in (None, "exp_avg", "exp_avg_sq")}


def test_a_step_that_one_rank_skips_is_a_drift_and_no_hang(played):
    together, alone = alike(played("skipped_steps"))
    assert together == {}
    assert "after step 2" in alone["message"]
    assert {("0.bias", None, 1), ("0.bias", "step", 1)} <= drifts_of(alone)


def test_ranks_meet_again_after_one_has_missed_a_check(played):
    assert {(name, None, 2) for name in ALL_SIX} <= drifts_of(alike(played("rank_that_misses_a_step")))
    assert played("rank_that_misses_a_step", "warned")[0] == ["step 1 goes unchecked: a rank did not come in 3 s"]


def test_uneven_inputs_under_join(played):
    assert played("joined") == [0] * 4
    assert played("joined", "warned") == SILENT


def test_a_guard_of_some_ranks(played):
    results = played("only_some_ranks_train")
    assert results[::2] == [{}, {}]
    assert drifts_of(alike(results[1::2])) == {("0.bias", None, 3)}


def test_a_mixed_checkpoint_is_refused_by_save_and_async_save(played):
    for outcome in alike(played("checkpoint_refused")):
        assert not outcome["is_written"]
        assert drifts_of(outcome) == {(name, None, 0) for name in ALL_SIX}


def test_a_checkpoint_is_repaired_first(played):
    assert alike(played("checkpoint_repaired")) == [{"is_clean": True, "is_written": True}] * 2


@pytest.mark.parametrize(("case", "words"), [("checkpoint_warned", "will mix"), ("checkpoint_of_a_copy", "may mix")])
def test_a_mixed_checkpoint_is_never_written_silently(played, case, words):
    assert alike(played(case)) == {"is_clean": False, "is_written": True}
    assert words in played(case, "warned")[0][-1]


def test_a_recording_sees_no_guard_and_holds_the_step_that_drifted(played):
    assert played("recorded")[0] == [["identical", 3], ["diverged", 2]]
