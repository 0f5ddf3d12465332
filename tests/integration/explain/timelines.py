"""Writes timelines in OpGuard's format, from lists of ops."""

import json
import struct
from dataclasses import dataclass, field

from support.jobs import run

MAIN = (("train.py", 40, "main"), ("model.py", 7, "forward"))


def tensor(*words, shape=(8, 16), dtype="float32"):
    """One word is the old signature; several are regions."""
    signature = list(words) if len(words) > 1 else float(struct.unpack("<i", struct.pack("<I", words[0]))[0])
    return {"shape": list(shape), "dtype": f"torch.{dtype}", "device": "cuda:0", "xor_signature": signature}


def number(value):
    return tensor(*struct.unpack("<I", struct.pack("<f", value)), 0, 0, 0, shape=())


@dataclass
class Op:
    function: str
    line: int
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    scalars: str = ""
    file: str = "/job/model.py"
    stack: tuple = MAIN


def chain(length=12, start=100):
    """Each op reads what the one before it made. The lines repeat, as in a loop."""
    return [Op("torch.matmul", 10 + i % 4, [tensor(start + i)], [tensor(start + i + 1)]) for i in range(length)]


def spoil(ops, first):
    """Gives an op another result, and all later ones other inputs and results."""
    return ops[:first] + [
        Op(op.function, op.line, op.inputs if i == 0 else [tensor(9000 + i)], [tensor(9001 + i)], op.scalars, op.file)
        for i, op in enumerate(ops[first:])
    ]


def lane_events(name, rank, ops):
    """As in OpGuard's files, an op comes before the frames that begin at its time."""
    thread = {"pid": 1, "tid": f"{name}:{rank}:stack"}
    opened = ()
    for counter, op in enumerate(ops, 1):
        call = f"<{op.function}>"
        tensors = [f"a{i}[(8, 16):{t['dtype']}]" for i, t in enumerate(op.inputs, 1)]
        arguments = ", ".join([call, *tensors, *filter(None, [op.scalars])])
        args = {"run": name, "rank": rank, "counter": counter, "fn": call, "sig": f"{call}({arguments})"}
        args |= {"file": op.file, "line": op.line, "io": {"inputs": op.inputs, "outputs": op.outputs}}
        # OpGuard's own conclusions are wrong on purpose.
        args |= {"status": "diff", "first_diff": counter == 1}
        yield {"ph": "X", "cat": "opguard", "ts": counter * 10, "dur": 10, "pid": 1, "tid": 10, "args": args}
        shared = 0
        while shared < min(len(opened), len(op.stack)) and opened[shared] == op.stack[shared]:
            shared += 1
        yield from ({"ph": "E", "ts": counter * 10, **thread} for _ in opened[shared:])
        for file, line, function in op.stack[shared:]:
            frame = {"run": name, "rank": rank, "original_path": f"/job/{file}", "line": line, "func": function}
            yield {"ph": "B", "cat": "opguard:stack", "ts": counter * 10, "args": frame, **thread}
        opened = op.stack


def events(*ranks):
    """Each rank is its ops in run1 and its ops in run2. The file mentions run2 first."""
    return [
        event
        for rank, (a, b) in enumerate(ranks)
        for event in (*lane_events("run2", rank, b), *lane_events("run1", rank, a))
    ]


def explain_text(folder, text, *options):
    path = folder / "timeline.json"
    path.write_text(text)
    return run("firstdiff", "explain", path, *options)


def explain_events(folder, listed):
    done = explain_text(folder, json.dumps({"traceEvents": listed}), "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == ["identical", "diverged", "inconclusive"].index(report["verdict"])
    return report


def explain(folder, *ranks):
    return explain_events(folder, events(*ranks))
