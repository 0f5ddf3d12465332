"""Makes OpGuard packets from values and source, and has `firstdiff explain` read them."""

import json
import math
import struct
from functools import reduce
from operator import xor

from support import DATA, jobs

SAMPLES = DATA / "evidence"
CODES = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i", "uint8": "B", "bool": "?"}
ENVIRONMENT = {"python": "3.12.1", "torch": "2.4.0", "gpu": "2 x test"}
LIMITS = ["Only wrapped calls were seen."]
HEADING = "--- Runtime observations ---"
SOURCE = '''\
    Returns the norm; see all_reduce(norms) (or not.
    """
    norms = []
    for grad in grads:
        norms.append(grad.norm())  # first
    total = torch.stack(norms).square().sum()
    dist.all_reduce(total, group=self.group)
    total = total.sqrt()  # second
    return total
'''


def encode(dtype, numbers):
    if dtype == "bfloat16":
        return b"".join(struct.pack("<f", number)[2:] for number in numbers)
    return struct.pack(f"<{len(numbers)}{CODES[dtype]}", *numbers)


def byte_ranges(size, regions):
    base, longer = divmod(math.ceil(size / 4), regions)
    edges = [min(size, 4 * (region * base + min(region, longer))) for region in range(regions + 1)]
    return [edges[region : region + 2] for region in range(regions)]


def tensor(value, dtype="float32", regions=4):
    numbers = value if isinstance(value, list) else [value]
    data = encode(dtype, numbers)
    ranges = byte_ranges(len(data), regions)
    words = [[int.from_bytes(data[at : at + 4], "little") for at in range(start, end, 4)] for start, end in ranges]
    return {
        "shape": [len(value)] if isinstance(value, list) else [],
        "dtype": f"torch.{dtype}",
        "xor_signature": [reduce(xor, region, 0) for region in words],
        "xor_sig_mode": "bytes",
        "xor_sig_layout": {"scheme": "flat-u32-le-v1", "regions": regions, "logical_nbytes": len(data)},
    }


def call(operation, line, inputs=(), outputs=(), **more):
    """`inputs` and `outputs` hold a pair of tensors for each place: run 1's and run 2's."""
    return [
        {
            "operation": operation,
            "captured_source_line": line,
            "function": "clip",
            "io": {"inputs": [pair[side] for pair in inputs], "outputs": [pair[side] for pair in outputs]},
            **more,
        }
        for side in (0, 1)
    ]


def pair(a, b, dtype="float32", regions=4):
    return tensor(a, dtype, regions), tensor(b, dtype, regions)


def observations(calls, file="lib/clip.py", shift=0):
    def placed(side, entry):
        run, line = f"run{side + 1}", entry["captured_source_line"] + side * shift
        return {"run": run, **entry, "captured_source_line": line, "source_file": f"{run}/{file}"}

    ranks = [[placed(side, entry) for side, entry in enumerate(entries)] for entries in calls]
    return {"ranks": [{"rank": rank, "observations": seen} for rank, seen in enumerate(ranks)], "limits": LIMITS}


def window(label, source, first):
    lines = source.splitlines()
    heading = f"--- {label}:{first}-{first + len(lines) - 1} (surrounding context) ---"
    return "\n".join([heading, *(f"{number}: {line}" for number, line in enumerate(lines, first))])


def packet(*calls, source=SOURCE, other_source=None, file="lib/clip.py", shift=0, environment=ENVIRONMENT):
    """One call for each rank. The source starts at line 11."""
    parts = ["Two runs differ.", "--- Recorded environment (both runs) ---", json.dumps(environment, indent=2)]
    parts += ["Commits were not recorded. Cite lines by run."]
    if source:
        parts += [window(f"run1/{file}", source, 11), window(f"run2/{file}", other_source or source, 11 + shift)]
    return "\n".join([*parts, HEADING, json.dumps(observations(calls, file, shift), indent=1), ""])


def two_ranks():
    """Rank 0 has its own differing norm, and rank 1 the reduced total."""
    calls = [
        call("None.append#40", 15, inputs=[pair(2.5, 2.25, "float64")]),
        call("None.sqrt#38", 18, outputs=[pair(8.0, 8.5)]),
    ]
    for entries in calls:
        entries[1]["unaligned_before"] = 7
    return calls


def flattened(text):
    return " ".join(text.split())


def run(data, *options, file="-"):
    data = data.encode() if isinstance(data, str) else data
    done = jobs.run_firstdiff("explain", file, *options, input=data, text=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def explain(data, *options, file="-"):
    status, output, errors = run(data, "--json", *options, file=file)
    assert output, errors
    report = json.loads(output)
    assert status == ["identical", "diverged", "inconclusive"].index(report["verdict"])
    return report
