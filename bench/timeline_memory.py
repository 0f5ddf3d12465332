"""Pipes generated OpGuard timelines into `firstdiff explain`, and prints its peak memory."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator

LIMIT_MB = 300


def _op(run: int, counter: int, result: int) -> str:
    tensor = '{"shape":[8],"dtype":"torch.float32","xor_signature":%d}'
    io = f'{{"inputs":[{tensor % counter}],"outputs":[{tensor % result}]}}'
    args = f'"run":"run{run}","rank":0,"counter":{counter},"fn":"<torch.add>","file":"m.py","line":{counter % 50}'
    return f'{{"ph":"X","cat":"opguard","ts":{counter},"pid":{run},"tid":1,"args":{{{args},"io":{io}}}}},'


def _frame(run: int, counter: int) -> str:
    where = f'"ts":{counter},"pid":{run},"tid":2'
    args = f'"run":"run{run}","rank":0,"file":"m.py","line":{counter % 50},"func":"forward"'
    return f'{{"ph":"E",{where}}},{{"ph":"B","cat":"opguard:stack",{where},"args":{{{args}}}}},'


def _events(has_stacks: bool, planted: int) -> Iterator[str]:
    """Short events cost the most memory for their size. The second run lacks an op now and then."""
    for counter in range(1, sys.maxsize):
        for run in (1, 2) if counter % 1000 else (1,):
            differs = run == 2 and counter >= planted
            yield _op(run, counter, 2 * counter + differs) + (_frame(run, counter) if has_stacks else "")


def _measure(megabytes: int, has_stacks: bool) -> float:
    planted = 501
    command = ["firstdiff", "explain", "-", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdin and child.stdout
        size = child.stdin.write('{"traceEvents":[')
        for event in _events(has_stacks, planted):
            size += child.stdin.write(event)
            if size >= megabytes * 10**6:
                break
        child.stdin.write('{"ph":"M"}]}')
        child.stdin.close()
        report = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    if report["findings"][0]["a"]["serial"] != planted:
        sys.exit(f"the planted difference was missed: {report['findings'][0]['summary']}")
    peak = usage.ru_maxrss * 1024 / 10**6
    print(
        f"{megabytes} MB {'with' if has_stacks else 'without'} stacks, {report['compared']['ops']:,} pairs of ops: "
        f"peak memory {peak:.0f} MB, CPU time {usage.ru_utime + usage.ru_stime:.1f} s"
    )
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500, help="the size of each timeline (default: 500)")
    megabytes = parser.parse_args().megabytes
    return int(max(_measure(megabytes, has_stacks) for has_stacks in (False, True)) >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
