"""keep_replicas_equal on four real ranks. scripts/sync_cases.py has the jobs."""

AVERAGED = ("stem.weight", "stem.bias", "head.weight", "head.bias", "first.2.bias", "second.2.bias")


def test_exactly_the_unreduced_gradients_are_reduced(results_of_case):
    # DTensor sums the gradients of marked_norm itself, and FSDP reduces over "dp".
    expected = {name: {"tp": "average"} for name in AVERAGED} | {
        f"norm.{key}": {"tp": "sum"} for key in ("weight", "bias")
    }
    assert [[way["reductions"] for way in ways] for ways in results_of_case("synced_gradients")] == [[expected] * 3] * 4


def test_accumulated_gradients_are_those_of_one_process(results_of_case):
    assert max(way["error"] for ways in results_of_case("synced_gradients") for way in ways) < 1e-5


def test_two_dimensions_and_a_gradient_that_arrives_twice(results_of_case):
    for outcome in results_of_case("synced_without_fsdp"):
        assert outcome["error"] < 1e-5
        assert outcome["reductions"]["norm.weight"] == {"dp": "average", "tp": "sum"}
        assert outcome["reductions"]["first.0.weight"] == {"dp": "average"}


def test_buckets_leave_during_backward_and_are_back_at_its_end(results_of_case):
    results = results_of_case("synced_dropout")
    assert results[0] == results[1] != results[2] == results[3]
    assert (results[0]["order"][0], results[0]["order"][-1]) == ("reduce", "reduce")
    assert "stem" in results[0]["order"]


def test_it_refuses_to_guess_on_every_rank(results_of_case):
    for outcomes in results_of_case("refused"):
        assert "norm.weight, norm.bias: cannot tell whether their gradients over 'tp'" in outcomes["hidden"]["message"]
        assert "head.weight: they already differ across 'tp'" in outcomes["unequal"]["message"]
        assert "replicated or partial" in outcomes["plain"]["message"]
        assert "pass that process group as group=" in outcomes["pairs"]["message"]


def test_a_marked_gradient_is_summed_once(results_of_case):
    for outcome in results_of_case("marked_by_hand"):
        assert outcome["is_summed"]
        assert outcome["reductions"] == {"1.weight": {"the group": "sum"}, "1.bias": {"the group": "sum"}}
        assert outcome["message"].startswith("1.bias: the job sums these gradients too")


def test_parameters_that_ddp_took_for_frozen(results_of_case):
    assert (
        results_of_case("thawed_under_ddp")
        == [[{}, {"0.weight": {"ddp": "average"}, "0.bias": {"ddp": "average"}}]] * 4
    )


def test_ddp_and_the_sync_share_a_gradient(results_of_case):
    for outcome in results_of_case("synced_beside_ddp"):
        assert outcome < 1e-5


def test_a_pipeline_schedule(results_of_case):
    for outcome in results_of_case("synced_pipeline"):
        assert outcome == {name: {"tensor": "average"} for name in ("0.weight", "0.bias", "2.bias")}


def test_the_example_ruins_its_checkpoint_unless_it_is_synced_or_repaired(results_of_case):
    random, operator, cured, repaired = results_of_case("example")[0]
    assert all(steps > 0 and gap > 0 for steps, gap in (random, operator))
    assert cured == repaired == [0, 0]
