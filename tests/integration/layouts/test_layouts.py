"""Runs that split one job differently, under real torchrun."""

import shutil

import pytest

import firstdiff
from support import jobs

HEALTHY = [
    ("one-1", "ddp-2"),
    ("one-1", "reduced_by_hand-2"),
    ("one-1", "fsdp-2"),
    ("one-1", "tensor_parallel-2"),
    ("one-1", "sequence_parallel-2"),
    ("one-1", "split_by_hand-2"),
    ("one-1", "pipeline-2"),
    ("one-1", "pipeline_renamed-2"),
    ("one-1", "fsdp_and_tensor_parallel-4"),
    ("one-1", "hybrid_sharded-4"),
    ("ddp-2", "ddp-4"),
    ("ddp-2", "fsdp-2"),
    ("ddp-2", "fsdp_and_tensor_parallel-4"),
    ("fsdp-2", "tensor_parallel-2"),
    ("split_by_hand-2", "split_by_hand-4"),
    ("pipeline-2", "hybrid_sharded-4"),
    ("one_accumulating-1", "ddp-4"),
    ("one_inference-1", "tensor_parallel_inference-2"),
    ("one_long-1", "ddp_long-2"),
    ("example-1", "example-2"),
]

# The healthy run, the faulty one, and the finding's cause, step, rank, module and line.
FAULTY = [
    ("one-1", "output_not_reduced-2", "missing_sync", 1, 0, "blocks.1.down", "partial = self.down("),
    ("split_by_hand-4", "output_not_reduced-2", "missing_sync", 1, 0, "blocks.1.down", "partial = self.down("),
    ("example-1", "example_with_bug-2", "missing_sync", 0, 0, "2.down", "self.down("),
    ("one-1", "gradient_not_reduced-2", "missing_sync", 2, 0, "blocks.0.up", "optimizer.step()"),
    ("hybrid_sharded-4", "gradient_not_reduced-2", "missing_sync", 2, 0, "blocks.0.up", "optimizer.step()"),
    ("one-1", "sum_for_mean-2", "collective", 1, 0, "head", "dist.all_reduce(parameter.grad)"),
    ("one-1", "same_shard_twice-2", "argument", 0, 1, "blocks.1.up", "chunk(RANKS)[part]"),
    ("one-1", "tensor_parallel_swapped_shards-2", "argument", 0, 0, "blocks.1.up", "RANKS - 1 - RANK"),
    ("one-1", "fsdp_other_epsilon-2", "argument", 2, 1, "blocks.1.norm", "self.norm(x)"),
    ("fsdp-2", "fsdp_other_epsilon-4", "argument", 2, 3, "blocks.1.norm", "self.norm(x)"),
    ("one-1", "pipeline_other_epsilon-2", "argument", 0, 1, "blocks.1.norm", "self.norm(x)"),
    ("one_inference-1", "tensor_parallel_other_scale-2", "argument", 0, 0, "blocks.1.attention", "self.scale"),
    ("one-1", "ddp_other_rate-2", "argument", 0, 0, "", "optimizer.step()"),
    ("one-1", "ddp_other_activation-2", "code_path", 0, 0, "blocks.1.act", "self.act("),
    ("one_batch_norm-1", "ddp_batch_norm-2", "code_path", 0, 0, "blocks.1.norm", "self.norm(x)"),
    ("one_clipped-1", "clipped_by_one_rank-2", "code_path", 0, 0, "head", "gradient.mul_("),
    ("one-1", "ddp_other_data-2", "input", 2, 0, "", "model(inputs)"),
    ("one_long-1", "ddp_long_then_faulty-2", "input", 5, 0, "", "wrapped(inputs"),
    ("one-1", "fsdp_resumed-2", "input", 2, 0, "embed", "optimizer.step()"),
    ("one-1", "ddp_other_seed-2", "random", 0, 0, "embed", "nn.Embedding("),
    ("one_dropout-1", "ddp_dropout-2", "random", 0, 0, "blocks.1.act.1", "self.act("),
]


@pytest.fixture
def diff(layouts):
    return lambda a, b, **options: firstdiff.diff(layouts / a, layouts / b, **options)


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(("a", "b"), HEALTHY)
def test_healthy_layouts_are_identical_up_to_rounding(diff, a, b):
    for report in (diff(a, b), diff(b, a)):
        assert (report.verdict, report.findings) == ("identical", []), str(report)
        assert report.raw["largest_error"] < 1e-4
        assert not any("lacks" in warning for warning in report.warnings)


@pytest.mark.parametrize("fault", FAULTY, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_a_fault_is_placed_whichever_run_comes_first(diff, fault):
    good, bad, cause, step, rank, module, line = fault
    for report, side in ((diff(good, bad), "b"), (diff(bad, good), "a")):
        (finding,) = report.raw["findings"]
        step_of_a = step - (2 if side == "a" and "resumed" in bad else 0)
        assert [finding[key] for key in ("cause", "step", "rank", "module")] == [cause, step_of_a, rank, module]
        assert any(line in finding[run]["user_line"]["source"] for run in "ab"), str(report)
        assert finding[side]["rank"] == rank


def test_the_loss_of_a_pipeline_is_taken_over_its_microbatches(diff):
    (finding,) = diff("one-1", "pipeline_undivided-2").raw["findings"]
    assert finding["summary"] == "In run B the loss is 10 times run A's."
    loss = diff("one-1", "pipeline_other_epsilon-2").raw["loss"]
    assert abs(loss["b"] / loss["a"] - 1) < 0.01


def test_another_precision_is_rounding_unless_a_number_forbids_it(diff):
    assert diff("one_bfloat16-1", "ddp_bfloat16-2").verdict == "identical"
    assert diff("one-1", "ddp_bfloat16-2").verdict == "identical"
    (finding,) = diff("one-1", "ddp_bfloat16-2", tolerance=1e-4).findings
    assert (finding.cause, finding.module) == ("argument", "blocks.0.attention.query")


def test_a_number_lets_a_small_fault_pass(diff):
    assert diff("one-1", "fsdp_other_epsilon-2", tolerance=0.05).verdict == "identical"


def test_rounding_that_grows_is_no_finding_and_no_proof(diff):
    largest = diff("one_long-1", "ddp_long-2", tolerance=1e-4).raw["largest_error"]
    report = diff("one_long-1", "ddp_long-2", tolerance=0.9 * largest)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "gradually, as rounding does" in words(report)


def test_the_report_says_what_it_could_not_compare_in_full(diff):
    sharded = diff("one-1", "fsdp-2", tolerance=1e-4)
    assert sharded.raw["boundaries"]["noisy"] == [f"blocks.{block}.attention.key.bias" for block in (0, 1)]
    assert sharded.raw["boundaries"]["by_magnitude"] > 0
    assert sharded.warnings == []
    (warning,) = diff("one-1", "split_by_hand-2").warnings
    assert "by magnitude alone: the gradient of blocks.1.down.weight" in warning
    assert "may be born on any of them" in words(diff("one-1", "ddp_other_data-2"))
    assert diff("one_clipped-1", "clipped_by_one_rank-2").raw["findings"][0]["confidence"] == "low"


def test_a_checkpoint_that_is_resumed_on_other_ranks_is_lined_up(diff):
    assert diff("one-1", "fsdp_resumed-2").raw["offset"] == 2
    assert diff("fsdp_resumed-2", "one-1").raw["offset"] == -2
    assert diff("one-1", "fsdp_resumed-2", offset=0).findings[0].step == 0


@pytest.mark.parametrize("run", ["ddp-2", "fsdp-2", "hybrid_sharded-4"])
def test_a_missing_rank_is_no_layout(layouts, tmp_path, run):
    for lost in (layouts / run).glob("process-*"):
        part = shutil.copytree(layouts / run, tmp_path / lost.stem, ignore=shutil.ignore_patterns(lost.name))
        for other in ("one-1", run):
            report = firstdiff.diff(layouts / other, part)
            assert (report.verdict, report.findings) == ("inconclusive", [])
            assert "no trace of rank" in words(report)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8, 0.99])
def test_a_rank_that_was_cut_short_is_no_fault(layouts, tmp_path, share):
    part = shutil.copytree(layouts / "fsdp-2", tmp_path / "part")
    trace = min(part.glob("process-*"))
    trace.write_bytes(trace.read_bytes()[: int(share * trace.stat().st_size)])
    report = firstdiff.diff(layouts / "one-1", part)
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_an_ignored_origin_leaves_the_verdict_open(diff):
    report = diff("one-1", "fsdp_other_epsilon-2", ignore=["aten::native_layer_norm"])
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_one_layout_is_compared_op_by_op_unless_asked(layouts, diff):
    again = diff("example-2", "example_again-2").raw
    assert (again["verdict"], again["tolerance"], "boundaries" in again) == ("identical", None, False)
    assert diff("one-1", "one_accumulating-1").verdict == "diverged"
    assert diff("one-1", "one_accumulating-1", boundaries=True).verdict == "identical"
    asked = jobs.report("diff", layouts / "one-1", layouts / "one_batch_norm-1", "--boundaries")
    assert (asked["verdict"], asked["boundaries"]["reason"]) == ("diverged", "that was asked for")


@pytest.mark.parametrize("question", ["races", "replicas"])
def test_the_example_has_no_race_and_no_drift(layouts, question):
    assert jobs.report(question, layouts / "example-2")["verdict"] == "identical"


@pytest.mark.parametrize(("a", "b"), [("one-1", "fsdp_other_epsilon-4"), ("same_shard_twice-2", "one-1")])
def test_pages_timelines_and_packets_carry_the_finding(diff, tmp_path, a, b):
    files = {kind: tmp_path / kind for kind in ("html", "perfetto", "evidence")}
    (finding,) = diff(a, b, **files).findings
    assert finding.module in files["html"].read_text()
    assert finding.module in files["perfetto"].read_text()
    assert firstdiff.explain(files["evidence"]).findings[0].summary == finding.summary
