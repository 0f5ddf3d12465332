"""`firstdiff explain` on timelines in OpGuard's format."""

import gzip
import json
import random
from dataclasses import replace

import pytest
from timelines import MAIN, Op, chain, events, explain, explain_events, explain_text, number, spoil, tensor

from support.jobs import report as json_report


def places(report):
    return [(f["cause"], f["rank"], *(f[side] and f[side]["serial"] for side in "ab")) for f in report["findings"]]


def with_op(ops, position, op):
    return [*ops[:position], op, *ops[position:]]


def test_runs_without_a_difference_are_inconclusive_whatever_opguard_concluded(tmp_path):
    report = explain(tmp_path, (chain(), chain()))
    assert (report["verdict"], report["compared"]["ops"], report["hypotheses"]) == ("inconclusive", 12, [])
    [reason] = report["lacking"]
    assert "leaves out large tensors" in reason


def test_an_op_with_equal_informative_inputs_is_blamed(tmp_path):
    report = explain(tmp_path, (chain(), spoil(chain(), 5)))
    assert places(report) == [("operator", 0, 6, 6)]
    assert report["findings"][0]["repeats"] == 6
    assert report["findings"][0]["relative_error"] is None
    assert report["observations"][0]["cites"] == ["run1/job/model.py:11", "run2/job/model.py:11"]


@pytest.mark.parametrize("zero", [tensor(0), tensor(0, 0, 0, 0)], ids=["old", "regional"])
def test_blind_inputs_make_the_cause_upstream(tmp_path, zero):
    a, b = ([*chain(3), Op("torch.norm", 30, [zero], [number(value)])] for value in (2.0, 2.5))
    report = explain(tmp_path, (a, b))
    assert places(report) == [("upstream", 0, 4, 4)]
    assert "blind" in report["findings"][0]["summary"]
    assert [report["observations"][0][key] for key in ("a", "b", "relative_error")] == [2.0, 2.5, 0.25]


def test_runs_that_agree_mostly_on_zeros_are_not_called_identical(tmp_path):
    ops = [Op("torch.add", 5, [tensor(0)], [tensor(0)])] * 9 + chain(2)
    report = explain(tmp_path, (ops, ops))
    assert report["verdict"] == "inconclusive"
    assert "36 of 44 signatures (82%)" in report["lacking"][0]


@pytest.mark.parametrize("function", ["None.matmul", "torch.nn.modules.linear.<anonymous>"])
def test_a_call_with_a_hidden_receiver_is_not_blamed(tmp_path, function):
    ops = [replace(op, function=function) for op in chain()]
    assert places(explain(tmp_path, (ops, spoil(ops, 2)))) == [("upstream", 0, 3, 3)]


def test_an_input_that_changed_is_traced_to_where_it_last_agreed(tmp_path):
    b = spoil(chain(), 5)
    b[5].inputs = [tensor(7)]
    report = explain(tmp_path, (chain(), b))
    assert places(report) == [("upstream", 0, 6, 6)]
    assert any("op 5 (matmul" in note for note in report["findings"][0]["notes"])


def test_old_and_regional_signatures_are_compared(tmp_path):
    a = [Op("torch.relu", 3, [tensor(0xF0000003)], [tensor(12)])]
    same, other = ([Op("torch.relu", 3, [tensor(0xF0000000, 1, 2, 0)], [tensor(4, 8, 0, last)])] for last in (0, 1))
    assert places(explain(tmp_path, (a, same))) == []
    assert places(explain(tmp_path, (a, other))) == [("operator", 0, 1, 1)]


def test_another_scalar_is_an_argument_and_another_address_is_not(tmp_path):
    def with_scalars(ops, text):
        return [replace(op, scalars=text if i == 4 else "") for i, op in enumerate(ops)]

    report = explain(tmp_path, (with_scalars(chain(), "0.5"), with_scalars(spoil(chain(), 4), "0.25")))
    assert places(report) == [("argument", 0, 5, 5)]
    assert "(0.5) against (0.25)" in report["findings"][0]["summary"]
    a, b = with_scalars(chain(), "<f at 0x7f01>"), with_scalars(spoil(chain(), 4), "<f at 0x7fe2a>")
    assert places(explain(tmp_path, (a, b))) == [("operator", 0, 5, 5)]


def test_a_one_sided_op_whose_result_is_read_is_a_code_path(tmp_path):
    b = spoil(chain(), 5)
    b[5].inputs = [tensor(7)]
    b = with_op(b, 5, Op("torch.clamp", 50, [tensor(105)], [tensor(7)]))
    assert places(explain(tmp_path, (chain(), b))) == [("code_path", 0, None, 6)]
    assert places(explain(tmp_path, (b, chain()))) == [("code_path", 0, 6, None)]


def test_a_one_sided_op_that_only_looks_at_the_value_is_not_blamed(tmp_path):
    b = spoil(chain(), 5)
    b[5].inputs = [tensor(7)]
    b = with_op(b, 5, Op("None.detach", 50, [], [tensor(7)]))
    assert places(explain(tmp_path, (chain(), b))) == [("upstream", 0, 6, 7)]


def test_logging_and_scratch_memory_do_not_make_runs_differ(tmp_path):
    a, b = (with_op(chain(), 2, Op("torch.empty", 60, [], [tensor(junk)])) for junk in (1, 2))
    report = explain(tmp_path, (a, with_op(b, 6, Op("torch.mean", 61, [tensor(105)], [number(1)]))))
    assert (places(report), len(report["lacking"])) == ([], 1)
    assert "1 op runs only in run2" in report["warnings"][1]


def test_a_later_op_that_the_first_difference_cannot_explain_is_another_finding(tmp_path):
    a, b = ([Op("torch.cumsum", 70, [tensor(5)], [tensor(result)])] * 2 for result in (6, 7))
    report = explain(tmp_path, (chain() + a, spoil(chain(), 9) + b))
    assert places(report) == [("operator", 0, 10, 10), ("operator", 0, 13, 13)]


@pytest.mark.parametrize("seed", range(25))
def test_a_planted_difference_is_found_through_reordering_moved_lines_and_extra_ops(tmp_path, seed):
    draw = random.Random(seed)
    a = [
        Op(f"torch.f{draw.randrange(3)}", draw.randrange(1, 5) * 10, [tensor(value)], [tensor(value * 3)])
        for value in (draw.choice([0, i + 1]) for i in range(120))
    ]
    planted = draw.choice([i for i, op in enumerate(a) if op.inputs != [tensor(0)]])
    shift = draw.choice([0, 2])
    b = [replace(op, line=op.line + shift, file="/other/model.py") for op in a]
    faulty = b[planted] = replace(b[planted], outputs=[tensor(0xBAD)])
    b += [Op("torch.std", 99, [tensor(1)], [tensor(2)])] * draw.randrange(3)
    draw.shuffle(b)
    report = explain(tmp_path, (a, b))
    assert places(report) == [("operator", 0, planted + 1, b.index(faulty) + 1)]
    assert (report["compared"]["ops"], report["findings"][0]["repeats"]) == (120, 0)


def counted(counts, value):
    """A counter's op after each of some ops that agree."""
    pairs = zip(chain(len(counts)), counts, strict=True)
    return [op for step, count in pairs for op in (step, Op("None.add_", 90, [], [value(count)]))]


def int64(count):
    return tensor(count, 0, 0, 0, shape=(), dtype="int64")


@pytest.mark.parametrize("value", [int64, number])
@pytest.mark.parametrize("length", [8, 6], ids=["whole", "cut"])
def test_a_counter_is_paired_by_its_place_and_not_by_its_value(tmp_path, value, length):
    report = explain(tmp_path, (counted(range(1, 9), value), counted(range(1, 2 * length, 2), value)))
    assert places(report) == [("upstream", 0, 4, 4)]
    assert [report["observations"][0][side] for side in "ab"] == [2, 3]
    assert not any("another order" in sentence for sentence in report["observed"])


def test_whole_numbers_that_merely_come_in_another_order_do_not_differ(tmp_path):
    assert places(explain(tmp_path, (counted([1, 2, 3, 4], int64), counted([3, 1, 4, 2], int64)))) == []


def test_a_shorter_run_is_compared_as_far_as_it_goes(tmp_path):
    report = explain(tmp_path, (chain(300), chain(100)))
    assert (report["verdict"], report["compared"]["ops"]) == ("inconclusive", 100)
    assert "cut short" in report["lacking"][0]
    b = spoil(chain(150), 20)
    b[20].inputs = [tensor(7)]
    assert places(explain(tmp_path, (chain(600), b))) == [("upstream", 0, 21, 21)]


def test_the_end_of_a_run_that_was_cut_is_not_paired_with_a_later_step(tmp_path):
    def step(norm, is_swapped):
        pair = [Op("torch.add", 1, [tensor(0)], [tensor(0)]), Op("torch.mul", 2, [tensor(0)], [tensor(0)])]
        return [*pair[:: -1 if is_swapped else 1], Op("torch.norm", 3, [tensor(0)], [number(norm)])]

    long = chain(2) + [op for count in range(30) for op in step(count, is_swapped=count == 0)]
    assert places(explain(tmp_path, (chain(2) + step(0.5, is_swapped=False), long))) == [("upstream", 0, 5, 5)]


def test_the_rank_that_made_a_difference_comes_before_those_that_received_it(tmp_path):
    def lane(ops, total):
        return [*ops, Op("torch.distributed.all_reduce", 80, [tensor(total)])]

    sound, faulty = (lane(chain(), 1), lane(chain(), 2)), (lane(chain(), 1), lane(spoil(chain(), 7), 2))
    report = explain(tmp_path, sound, sound, faulty)
    assert places(report) == [("operator", 2, 8, 8)]
    assert [(seen["rank"], seen["role"]) for seen in report["observations"]] == [
        (0, "received"),
        (1, "received"),
        (2, "local"),
    ]


@pytest.mark.parametrize("ranks", [[(chain(), [])], [(chain(), chain()), ([], chain())]], ids=["run", "rank"])
def test_a_missing_run_or_rank_is_inconclusive(tmp_path, ranks):
    report = explain(tmp_path, *ranks)
    assert report["verdict"] == "inconclusive"
    assert "alone" in report["lacking"][0]


def test_stacks_and_order_come_from_times_and_counters_not_from_the_file(tmp_path):
    a, b = chain(), spoil(chain(), 5)
    a[5].stack = (*MAIN, ("layers.py", 3, "project"))
    listed = sorted(events((a, b)), key=lambda event: (event["ph"] == "X", -event["ts"]))
    finding = explain_events(tmp_path, listed)["findings"][0]
    frames = [[(frame["file"], frame["line"]) for frame in finding[side]["stack"]] for side in "ab"]
    outer = [("/job/model.py", 7), ("/job/train.py", 40)]
    assert frames == [[("/job/model.py", 11), ("/job/layers.py", 3), *outer], [("/job/model.py", 11), *outer]]


def test_steps_are_counted_by_the_optimizer_s_profiler_label(tmp_path):
    label = Op("torch._ops.profiler._record_function_enter_new", 605, scalars="Optimizer.step#Adam.step, None")
    a, b = (with_op(with_op(with_op(ops, 9, label), 4, label), 2, label) for ops in (chain(), spoil(chain(), 5)))
    assert explain(tmp_path, (a, b))["findings"][0]["step"] == 2


def test_a_known_issue_needs_its_code_on_the_stack(tmp_path):
    def sources(file):
        stack = (*MAIN, (file, 1700, "get_grad_norm_direct"))
        a, b = ([Op("torch.norm", 30, [tensor(0)], [number(value)], stack=stack)] for value in (2.0, 3.0))
        return [hypothesis["source"] for hypothesis in explain(tmp_path, (a, b))["hypotheses"]]

    assert sources("site-packages/deepspeed/runtime/zero/stage_1_and_2.py")[0].endswith("/issues/5545")
    assert set(sources("clipping.py")) == {None}


INSTRUMENTED = """\
from opguard.runtime_tracer import flush_trace_buffer
from opguard.wrapped_ops import make_wrapper
import operator
opguard_wrapped__norm = make_wrapper(tag_prefix='norm')
import torch
def total(x):
    dist.all_reduce(x)
    flush_trace_buffer()
    y = opguard_wrapped__norm(6)(torch.norm, x)
    return y
total(load(token="abcdefgh12345"))
"""


def explain_with_source(folder, op, *options, sources=None, copy="model_1.py"):
    listed = events(tuple([replace(op, outputs=[number(value)])] for value in (2.5, 3.5)))
    for event in listed:
        if event["ph"] == "B":
            event["args"]["source_file"] = copy if event["args"]["run"] == "run2" else "model_1.py"
    sources = sources or {"/job/model.py": {"content": INSTRUMENTED, "saved_path": "model_1.py"}}
    done = explain_text(folder, json.dumps({"traceEvents": listed, "sourceFiles": sources}), "--json", *options)
    return json.loads(done.stdout)


def frames(place):
    return [(frame["line"], frame["source"]) for frame in place["stack"]]


IN_TOTAL = Op("torch.norm", 6, [tensor(0)], stack=(("model.py", 11, "<module>"), ("model.py", 9, "total")))


def test_embedded_source_is_quoted_at_its_original_lines_and_without_secrets(tmp_path):
    report = explain_with_source(tmp_path, IN_TOTAL, "--evidence", tmp_path / "packet.txt")
    assert frames(report["findings"][0]["a"]) == [
        (6, "y = opguard_wrapped__norm(6)(torch.norm, x)"),
        (8, 'total(load(token="***"))'),
    ]
    assert report["observations"][0]["role"] == "received"
    packet = (tmp_path / "packet.txt").read_text()
    assert "3:     dist.all_reduce(x)" in packet
    assert "abcdefgh" not in packet
    assert "flush_trace_buffer" not in packet


def test_the_user_s_original_line_is_cited_for_an_op_in_a_library(tmp_path):
    op = Op("torch.norm", 80, [tensor(0)], file="/env/site-packages/torch/x.py", stack=(("model.py", 7, "total"),))
    report = explain_with_source(tmp_path, op)
    assert report["findings"][0]["a"]["user_line"]["line"] == 3
    assert report["observations"][0]["cites"][2:] == ["run1/job/model.py:3", "run2/job/model.py:3"]


def test_one_run_s_copy_of_a_file_is_not_quoted_for_the_other(tmp_path):
    finding = explain_with_source(tmp_path, IN_TOTAL, copy="model_2.py")["findings"][0]
    assert [frames(finding[side])[-1] for side in "ab"] == [(8, 'total(load(token="***"))'), (11, "")]


@pytest.mark.parametrize("sources", [[1], {"/job/model.py": None}, {"/job/model.py": {"content": 3}}])
def test_sources_in_an_unknown_form_are_passed_over(tmp_path, sources):
    assert frames(explain_with_source(tmp_path, IN_TOTAL, sources=sources)["findings"][0]["a"])[0] == (6, "")


def test_a_gzipped_bare_list_of_events_reads_the_same(tmp_path):
    ranks = chain(), spoil(chain(), 5)
    path = tmp_path / "timeline.json.gz"
    path.write_bytes(gzip.compress(json.dumps(events(ranks)).encode()))
    assert json_report("explain", path) == explain(tmp_path, ranks)


def edited(**changes):
    listed = events((chain(2), chain(2)))
    listed[0]["args"] |= changes
    return json.dumps({"traceEvents": listed}, indent=1)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (edited()[:1500], "line "),
        (edited(run="run0"), "third run"),
        (edited(run=None), '"run"'),
        (edited(rank="first"), "a rank must be"),
        (edited(io=[]), '"io"'),
        (edited(io={"inputs": [tensor(1) | {"xor_signature": 0.5}]}), "32-bit"),
        ('{"traceEvents": [{"ph": "X", "cat": "cpu_op"}]}', "OpGuard's ops"),
        ('{"traceEvents": [3]}', "must be an object"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_cut_or_malformed_timeline_is_refused_with_the_reason(tmp_path, text, says):
    done = explain_text(tmp_path, text)
    assert (done.returncode, done.stdout) == (2, "")
    assert says in done.stderr
