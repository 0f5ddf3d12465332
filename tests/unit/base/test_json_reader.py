"""The streaming JSON reader against Python's."""

import ast
import gzip
import json
import math
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support import ROOT

HERE = Path(__file__).resolve().parent
CHUNK = 32 << 10
quickly = settings(max_examples=150, deadline=None, derandomize=True, database=None)

texts = st.text(st.characters() | st.sampled_from('"\\\n\0\ud800\udc00\U0001f600'), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)
PIECES = [*'{}[],:"\\-+.eE01 \n\tu', "null", "true", "NaN", "Infinity", "\\u00e9", "\\ud83d", '"a"', "12"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    driver = tmp_path_factory.mktemp("json") / "driver"
    names = ["arena", "error", "input_stream", "json_reader", "paging", "spill", "text"]
    sources = [ROOT / f"src/base/{name}.c" for name in names]
    flags = ["-std=c11", "-D_GNU_SOURCE", f"-I{ROOT}/src", f"-I{ROOT}/include"]
    subprocess.run(["cc", *flags, HERE / "json_driver.c", *sources, "-lz", "-lm", "-o", driver], check=True)
    return lambda data: subprocess.run([driver], input=data, capture_output=True, check=False)


def comparable(value, is_ours):
    """Numbers as the reader keeps them, and strings with what C cannot hold replaced."""
    if isinstance(value, dict):
        return {comparable(key, is_ours): comparable(item, is_ours) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item, is_ours) for item in value]
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        if not is_ours:
            return re.sub("[\0\ud800-\udfff]", "\ufffd", value).encode()
        value = float.fromhex(value)
    if type(value) is int and not -(2**63) <= value < 2**63:
        value = float(value)
    return "NaN" if isinstance(value, float) and math.isnan(value) else (value, isinstance(value, bool))


def assert_same(done, text):
    assert done.returncode == 0, done.stderr
    assert comparable(ast.literal_eval(done.stdout.decode()), True) == comparable(json.loads(text), False)


@quickly
@given(
    values,
    st.sampled_from([None, 2]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
    st.integers(1, 40),
)
@example([2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 867858783.0, -0.0, 5e-324], None, True, "utf-8", False, 9)
def test_it_reads_what_python_writes_across_the_end_of_a_chunk(read, value, indent, ascii_only, encoding, zips, early):
    text = json.dumps(value, indent=indent, ensure_ascii=ascii_only or bool(re.search(r"\\ud[8-f]", ascii(value))))
    data = (" " * (CHUNK - early) + text).encode(encoding)
    assert_same(read(gzip.compress(data) if zips else data), text)


@settings(quickly, max_examples=400)
@given(values, st.lists(st.sampled_from(PIECES), max_size=3), st.integers(0, 200), st.integers(0, 3))
def test_it_accepts_just_what_python_accepts(read, value, pieces, place, removed):
    text = json.dumps(value)
    place %= len(text) + 1
    text = text[:place] + "".join(pieces) + text[place + removed :]
    done = read(text.encode())
    try:
        json.loads(text)
    except ValueError:
        assert done.returncode == 1
        assert re.match(rb"standard input: line \d+, column \d+: ", done.stderr)
    else:
        assert_same(done, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n "b" 2}', "line 2, column 6: the JSON needs a colon, but has `2}`"),
        ("[1, 2,]", "line 1, column 7: the JSON needs a value, but has `]`"),
        ('\n\n["abc', "line 3, column 6: the JSON is cut short where the end of a string should follow"),
        ("[tru", "column 5: the JSON is cut short"),
        ('["\\u12', "column 7: the JSON is cut short"),
        ("[\x1b[2J]", "but has `\\x1b`"),
        ("[" * 101, "column 101: the JSON's nesting is over the limit of 100 levels"),
        ("1" * 401, "over the limit of 400 characters"),
        pytest.param("[" + "0," * 2_000_000, "over the limit of 64 MB", id="large"),
    ],
)
def test_a_message_says_where_and_what(read, text, message):
    assert message in read(text.encode()).stderr.decode()


def test_the_deepest_nesting_is_read(read):
    assert read(b"[" * 100 + b"]" * 100).returncode == 0
