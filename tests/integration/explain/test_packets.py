"""What `explain` concludes from an OpGuard packet."""

import math
import textwrap

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from packets import LIMITS, SOURCE, byte_ranges, call, encode, explain, flattened, packet, pair, run, tensor, two_ranks

SAME = pair([1.0, 2.0], [1.0, 2.0])
OTHER = pair(1.0, 1.5)
LARGE = [number * 1.37 for number in range(40)]


def only(report, key):
    (item,) = report[key]
    return item


def test_a_differing_input_clears_the_op_and_a_reduced_value_is_only_received():
    report = explain(packet(*two_ranks(), shift=2))
    local, received = report["observations"]
    assert [local[key] for key in ("rank", "op", "a", "b", "role")] == [0, "append", 2.5, 2.25, "local"]
    assert [received[key] for key in ("rank", "op", "a", "b", "role")] == [1, "sqrt", 8.0, 8.5, "received"]
    assert (local["relative_error"], received["relative_error"]) == (0.1, 0.0625)
    assert local["cites"] == ["run1/lib/clip.py:15", "run2/lib/clip.py:17"]
    assert received["cites"] == [f"run{run}/lib/clip.py:{line}" for run, line in [(1, 18), (1, 17), (2, 20), (2, 19)]]
    finding = only(report, "findings")
    assert [finding[key] for key in ("cause", "rank", "step", "repeats")] == ["upstream", 0, None, 1]
    assert "2.5 against 2.25" in finding["summary"]
    assert "7 unpaired events before the observed call on both ranks" in only(report, "warnings")
    assert "2 lines lower in run 2" in only(report, "warnings")
    assert report["limits"] == [*LIMITS, "Commits were not recorded."]
    assert "configuration or code" in report["hypotheses"][0]["summary"]
    assert all(hypothesis["test"] and hypothesis["source"] is None for hypothesis in report["hypotheses"])


def test_the_text_keeps_observed_inferred_and_unknown_apart():
    status, text, _ = run(packet(*two_ranks()))
    observed, _, rest = flattened(text).partition("Observed:")[2].partition("Inferred:")
    inferred, _, unknown = rest.partition("Unknown:")
    assert status == 1
    assert "2.5 against 2.25, 10% apart, beyond rounding" in observed
    assert "dist.all_reduce at run1/lib/clip.py:17" in inferred
    assert "where" not in inferred and "was born" in unknown and LIMITS[0] in unknown


NUMBERS = {
    "float64": st.floats(-1e100, 1e100),
    "float32": st.floats(width=32, allow_nan=False, allow_infinity=False),
    "float16": st.floats(width=16, allow_nan=False, allow_infinity=False),
    "bfloat16": st.integers(-255, 255).map(lambda number: number / 64),
    "int64": st.integers(-(2**63), 2**63 - 1),
    "int32": st.integers(-(2**31), 2**31 - 1),
    "uint8": st.integers(0, 255),
    "bool": st.booleans(),
}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from(sorted(NUMBERS)), st.integers(1, 12), st.sampled_from([1, 4, 8]))
def test_small_tensors_give_their_numbers_and_large_ones_their_regions(data, dtype, count, regions):
    a, b = (data.draw(st.lists(NUMBERS[dtype], min_size=count, max_size=count)) for _ in "ab")
    tensors = pair(a, b, dtype, regions)
    words = list(zip(*(one["xor_signature"] for one in tensors), strict=True))
    assume(any(x != y for x, y in words))
    seen = only(explain(packet(call("torch.mul#1", 15, inputs=[tensors]))), "observations")
    size = len(encode(dtype, a))
    if size > 4 * regions:
        differing = [span for span, (x, y) in zip(byte_ranges(size, regions), words, strict=True) if x != y]
        assert (seen["a"], seen["b"], seen["relative_error"], seen["size"]) == (None, None, None, None)
        assert seen["regions"] == (differing if regions > 1 else [])
        return
    assert (seen["a"], seen["b"]) == ((a, b) if count > 1 else (a[0], b[0]))
    error = math.hypot(*(x - y for x, y in zip(a, b, strict=True))) / math.hypot(*a) if any(a) else math.inf
    assert seen["relative_error"] == (pytest.approx(error) if math.isfinite(error) else None)


def test_an_old_signature_is_signed_and_holds_four_bytes():
    def old(word, dtype):
        return {"shape": [], "dtype": f"torch.{dtype}", "xor_signature": float(word)}

    calls = [call("torch.neg#1", 15, [(old(-(2**30), dtype), old(2**30, dtype))]) for dtype in ("float32", "float64")]
    assert [(seen["a"], seen["b"]) for seen in explain(packet(*calls))["observations"]] == [(-2, 2), (None, None)]


@pytest.mark.parametrize(
    ("values", "dtype", "size", "words"),
    [
        ((1.0, 1.0000001), "float32", "rounding", "1 against 1.0000001"),
        ((1.0, 1.0078125), "bfloat16", "rounding", "1 against 1.0078125"),
        ((1.0, 1.0078125), "float16", "beyond_rounding", "1 against 1.0078125"),
        ((1.0, math.nan), "float32", "beyond_rounding", "1 against nan"),
        ((False, True), "bool", "beyond_rounding", "false against true"),
    ],
)
def test_rounding_is_judged_by_the_dtype(values, dtype, size, words):
    report = explain(packet(call("torch.mul#1", 15, inputs=[pair(*values, dtype)])))
    assert only(report, "findings")["size"] == size
    assert words in only(report, "findings")["summary"]
    assert ("another order" in report["hypotheses"][0]["summary"]) == (size == "rounding")


@pytest.mark.parametrize(
    ("operation", "inputs", "outputs", "cause", "words"),
    [
        ("torch.mm#1", [SAME], [OTHER], "operator", "inputs are equal"),
        ("torch.mm#1", [pair(LARGE, LARGE)], [OTHER], "operator", "same signatures"),
        ("torch.mm#1", [SAME, OTHER], [OTHER], "upstream", "Input 1 of mm"),
        ("torch.mm#1", [pair([1.0] * 16, [2.0] * 16)], [OTHER], "upstream", "blind"),
        ("torch.mm#1", [({"type": "cpu"},) * 2], [OTHER], "upstream", "blind"),
        ("torch.mm#1", [({**SAME[0], "xor_sig_mode": "placeholder-meta"},) * 2], [OTHER], "upstream", "blind"),
        ("None.mm#1", [SAME], [OTHER], "upstream", "method"),
        ("None.stack#1", [SAME], [OTHER], "operator", "inputs are equal"),
        ("torch.relu_#1", [OTHER], [], "upstream", "hashed after the call"),
        ("dist.all_gather#1", [SAME], [OTHER], "upstream", "other ranks"),
        ("torch.mm#1", [(tensor(1.0), tensor(1.0, "float16"))], [], "argument", "float32[] against a float16[]"),
        ("torch.zeros#1", [], [pair([0.0], [0.0, 0.0])], "argument", "float32[1] against a float32[2]"),
        ("functional.dropout#1", [SAME], [OTHER], "random", "generator"),
        ("torch.from_numpy#1", [], [OTHER], "input", "outside"),
        ("torch.empty#1", [], [OTHER], "uninitialized", "only if it is read"),
    ],
)
def test_an_op_is_blamed_only_when_all_that_it_read_agrees(operation, inputs, outputs, cause, words):
    report = explain(packet(call(operation, 16, inputs, outputs)))
    assert only(report, "findings")["cause"] == cause
    assert words in only(report, "findings")["summary"]
    assert report["hypotheses"]


def test_other_ops_are_another_code_path():
    calls = [call("torch.mm#1", 16)[0], call("torch.addmm#1", 16)[1]]
    assert only(explain(packet(calls)), "findings")["cause"] == "code_path"


@pytest.mark.parametrize("paste", [str, flattened])
@pytest.mark.parametrize(
    ("source", "role"),
    [
        ("dist.all_reduce(x)\ny = x.sqrt()", "received"),
        ("dist.all_reduce(other)\ny = x.sqrt()", "local"),
        ("dist.all_reduce(x_max)\ny = x.sqrt()", "local"),
        ("dist.all_reduce(x)\nx = fresh()\ny = x.sqrt()", "local"),
        ("dist.all_reduce(x)\nx /= world\nz = x * 2\ny = z.sqrt()", "received"),
        ("# dist.all_reduce(x)\nlog('all_reduce(x)')\ny = x.sqrt()", "local"),
        ("dist.all_reduce(x)\ndef other(x):\n    y = x.sqrt()", "local"),
        ("dist.all_reduce(\n    op=SUM,\n    tensor=self.x.data,\n)\ny = self.x.sqrt()", "received"),
        ("dist.all_reduce(self.other, group=g)\ny = self.x.sqrt(g)", "local"),
        ("dist.all_gather_into_tensor(x, mine)\ny = x.sqrt()", "received"),
        ("dist.all_gather_into_tensor(whole, x)\ny = x.sqrt()", "local"),
        ("x = funcol.all_reduce(mine, 'sum', group)\ny = x.sqrt()", "received"),
        ("x = torch.broadcast_to(mine, shape)\ny = x.sqrt()", "local"),
        ("opguard_wrapped__dist_broadcast(3)(dist.broadcast, x, 0)\ny = wrapped(4)(x.sqrt)", "received"),
        ("if big:\n    dist.all_reduce(x)\nelse:\n    y = x.sqrt()", "local"),
        ("if n > 12:\n    dist.reduce(x, 0)\ny = x.sqrt()", "received"),
        ("y = dist.all_reduce(x).sqrt()", "received"),
    ],
)
def test_only_a_collective_that_wrote_the_value_makes_it_received(source, role, paste):
    line = 10 + len(source.splitlines())
    text = packet(call("None.sqrt#1", line, outputs=[OTHER]), source=source + "\ndist.all_reduce(y)")
    assert only(explain(paste(text)), "observations")["role"] == role


def test_indentation_shows_that_another_branch_did_not_run():
    source = textwrap.indent("if big:\n    dist.all_reduce(x)\nelse:\n    log()\n    y = x.sqrt()", "    ")
    report = explain(packet(call("None.sqrt#1", 15, outputs=[OTHER]), source=source))
    assert only(report, "observations")["role"] == "local"


@pytest.mark.parametrize("source", ["", "x = 1"])
def test_without_its_source_a_role_is_unknown(source):
    report = explain(packet(*two_ranks(), source=source))
    assert [seen["role"] for seen in report["observations"]] == ["unknown", "unknown"]
    assert only(report, "findings")["rank"] == 0


def test_the_finding_is_on_the_one_rank_that_did_not_receive():
    local, received = two_ranks()
    report = explain(packet(*[received] * 5, local, *[received] * 58))
    assert [only(report, "findings")[key] for key in ("rank", "repeats")] == [5, 63]
    assert report["compared"]["ranks"] == len(report["observations"]) == 64


def test_independent_origins_are_listed_earliest_first():
    late, early = call("torch.stack#9", 16, [SAME], [OTHER]), call("torch.randn#3", 15, [], [OTHER])
    findings = explain(packet(late, early, late, two_ranks()[1]))["findings"]
    assert [(one["cause"], one["rank"], one["repeats"]) for one in findings] == [("random", 1, 1), ("operator", 0, 1)]


@pytest.mark.parametrize("calls", [[], [call("torch.mm#1", 16, [SAME], [SAME])], [call("torch.mm#1", 16)[:1]]])
def test_a_packet_without_a_difference_proves_nothing(calls):
    report = explain(packet(*calls))
    assert (report["verdict"], report["findings"], report["hypotheses"]) == ("inconclusive", [], [])
    assert report["lacking"]


def test_other_source_and_versions_are_listed():
    environment = {"run1": {"torch": "2.4.0", "amp": True}, "run2": {"torch": "2.5.1", "amp": True}}
    text = packet(*two_ranks(), other_source=SOURCE.replace("square", "abs"), environment=environment)
    source, version = explain(text)["other_differences"]
    assert (source["key"], source["b"]) == ("source.clip.py", "line 16: total = torch.stack(norms).abs().sum()")
    assert version == {"key": "torch", "a": "2.4.0", "b": "2.5.1"}


def test_another_device_is_listed():
    moved = {**OTHER[0], "device": "cuda:0"}, {**OTHER[1], "device": "cpu"}
    report = explain(packet(call("torch.stack#1", 16, [SAME], []), call("torch.stack#1", 16, [], [moved])))
    assert only(report, "other_differences") == {"key": "device", "a": "cuda:0", "b": "cpu"}


@pytest.mark.parametrize(
    ("version", "file", "appears"),
    [
        ("0.14.0", "deepspeed/runtime/zero/stage_1_and_2.py", True),
        ("0.14.4", "deepspeed/runtime/zero/stage_1_and_2.py", False),
        ("0.14.0", "lib/clip.py", False),
    ],
)
def test_a_known_issue_needs_its_version_and_its_code(version, file, appears):
    calls = [[{**entry, "function": "get_grad_norm_direct"} for entry in entries] for entries in two_ranks()]
    first = explain(packet(*calls, file=file, environment={"deepspeed": version}))["hypotheses"][0]
    assert ("overlap_comm" in first["test"]) == (first["source"] is not None) == appears
