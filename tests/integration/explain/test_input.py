"""A packet as people bring it, whole or broken."""

import gzip
import json
import re
import textwrap

import pytest
from packets import HEADING, LIMITS, SAMPLES, call, explain, flattened, observations, packet, pair, run, two_ranks

PACKET = packet(*two_ranks(), shift=2)
BARE = json.dumps(observations(two_ranks(), shift=2))
FORMS = {
    "one line": flattened,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "indented": lambda text: textwrap.indent(text, "    "),
    "wrapped": lambda text: textwrap.fill(flattened(text), 50, break_long_words=False, break_on_hyphens=False),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "fence": lambda text: f"Here it is {{as promised}}:\n```json\n{text}\n```\nThanks, all.",
    "quotes": lambda text: f'"{text}"',
    "single quotes": lambda text: f"'{flattened(text)}'",
    "curly quotes": lambda text: f"\u201c{text}\u201d",
    "string literal": json.dumps,
    "spreadsheet cell": lambda text: '"' + text.replace('"', '""') + '"',
    "reply": lambda text: textwrap.indent(text, "> > "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
}


@pytest.mark.parametrize("text", [PACKET, BARE], ids=["packet", "bare"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(text, form):
    assert explain(FORMS[form](text)) == explain(text)


@pytest.mark.parametrize("form", ["crlf", "gzipped utf-16", "fence", "quotes"])
def test_a_timeline_is_told_by_its_content_too(form):
    timeline = (SAMPLES / "timeline.json").read_text()
    assert explain(FORMS[form](timeline)) == explain(timeline)
    assert explain(timeline)["evidence"] == "timeline"


def test_curly_quotes_are_undone_only_where_they_replace_straight_ones():
    assert explain(re.sub('"(.*?)"', "\u201c\\1\u201d", PACKET)) == explain(PACKET)
    limit = "Only \u201cranks\u201d were seen."
    assert limit in explain(PACKET.replace(LIMITS[0], limit))["limits"]


def test_a_file_reads_as_standard_input_does_whatever_its_name(tmp_path):
    (tmp_path / "timeline.json.gz").write_text(PACKET)
    assert explain("", file=tmp_path / "timeline.json.gz") == explain(PACKET)


def test_bare_observations_give_the_same_numbers_and_finding():
    whole, bare = explain(PACKET), explain(BARE)
    assert [(seen["a"], seen["b"]) for seen in bare["observations"]] == [(2.5, 2.25), (8.0, 8.5)]
    assert [one["summary"] for one in bare["findings"]] == [one["summary"] for one in whole["findings"]]


def test_source_may_quote_a_heading():
    source = f'print("""\n{HEADING} {{"ranks": []}}""")\nx = torch.mm(a, b)'
    text = packet(call("torch.mm#1", 13, [pair(1.0, 2.0)]), source=source)
    assert explain(text)["observations"][0]["role"] == "local"


def test_names_from_a_packet_cannot_drive_the_terminal():
    _, text, _ = run(packet(call("torch.m\x1b[2Jm#1", 16, [pair(1.0, 2.0)])))
    assert "m\\x1b[2Jm" in text and "\x1b" not in text


def line_of(words):
    return PACKET[: PACKET.index(words)].count("\n") + 1


BROKEN = {
    "empty": (" \n", "is empty"),
    "prose": ("Loss went up.", "neither an evidence packet nor an OpGuard timeline"),
    "other json": ('{"a": 1}', "neither an evidence packet"),
    "binary": (b"PK\x03\x04\x00", "column 5: a zero byte"),
    "cut in source": (
        PACKET[: PACKET.index("total.sqrt")],
        f"line {line_of('total.sqrt')}, column 17: the packet is cut",
    ),
    "cut in json": (PACKET[: PACKET.index("None.sqrt")], f"line {line_of('None.sqrt')}, column 20: the JSON is cut"),
    "cut gzip": (gzip.compress(PACKET.encode())[:-20], "gzip data is cut short"),
    "no comma": (PACKET.replace('"3.12.1",', '"3.12.1"'), f"line {line_of('2.4.0')}, column 3: the JSON needs a comma"),
    "closed early": (BARE.replace('], "limits"', ']}, "limits"'), "needs nothing more"),
    "two packets": (PACKET * 2, "holds 2 packets"),
    "no ranks": (PACKET.replace('"ranks"', '"others"'), 'need "ranks", a list'),
    "bad rank": (BARE.replace('"rank": 1', '"rank": "one"'), '"rank", a whole number'),
    "no io": (BARE.replace('"io"', '"oi"'), 'needs "operation", a string, and "io"'),
    "wide word": (BARE.replace("[0, ", "[4294967296, ", 1), "32-bit whole numbers"),
    "lost word": (BARE.replace("[0, ", "[", 1), "layout has 4 regions, but the xor_signature has 3"),
    "wrong size": (BARE.replace("float64", "float32", 1), "logical_nbytes is 8, but a float32[] has 4"),
    "deep": (HEADING + '{"ranks": ' + "[" * 100_000, "over the limit of 100 levels"),
    "long": (gzip.compress(PACKET.encode() + b" " * (17 << 20), 1), "over the limit of 16 MB"),
    "many ranks": (json.dumps({"ranks": [0] * 16385}), "over the limit of 16384"),
    "much source": (packet(source="x\n" * 50_001), "100000 quoted lines"),
    "newer": ('{"firstdiff_packet": 2, "ranks": []}', "upgrade"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_input_is_told_where_and_what(fault):
    data, words = BROKEN[fault]
    status, output, errors = run(data, "--json")
    assert (status, output) == (2, "")
    assert "standard input" in errors and words in flattened(errors)


def test_a_path_must_be_a_file(tmp_path):
    assert "is a folder" in run("", file=tmp_path)[2]
    assert "No such file" in run("", file=tmp_path / "absent")[2]
