"""The steps of llama.py under OpGuard, whose folder OPGUARD_FOLDER names.

OpGuard rewrites source files. Its automation protocol keeps to those in the job's folder, so that is a copy here, and
PyTorch is left alone. Of nested calls it records the outermost, so it sees a few calls where firstdiff sees every op.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llama import Shape

ROUNDS = 5
# `plain` is the same module, from outside the job's folder. All the time that is not its own is OpGuard's step's, and
# the pause lets OpGuard's thread write what it has queued.
JOB = """
import json, pathlib, runpy, time, torch, llama
torch.set_num_threads(1)
plain_source, rounds, turns = json.loads(pathlib.Path("turns.json").read_text())
plain, ratios = runpy.run_path(plain_source, run_name="llama"), []
for shape, steps in turns:
    traced, untraced = llama.Training(llama.Shape(**shape)), plain["Training"](plain["Shape"](**shape))
    for count in (1, rounds):
        start, own = time.process_time(), 0
        for _ in range(count):
            for _ in range(steps):
                traced.step()
            own -= time.thread_time()
            for _ in range(steps):
                untraced.step()
            own += time.thread_time()
        time.sleep(1)
    ratios.append((time.process_time() - start - own) / own)
pathlib.Path("ratios.json").write_text(json.dumps(ratios))
"""


def _ask(folder: Path, action: str, **request: Any) -> Any:
    job = folder / "job"
    workload: dict[str, object] = {
        "cwd": str(job),
        "launcher": [sys.executable],
        "script": str(job / "job.py"),
        "args": [],
        "ranks": [0],
    }
    workload["env"] = {
        "OPGUARD_CALLSITE_INCLUDE_CPU": "1",
        "OPGUARD_CALLSITE_CUPTI": "0",
        "OPGUARD_CALLSITE_CUDAAPI": "0",
    }
    request |= {"protocol_version": 1, "output": str(folder / action), "workload": workload}
    if action != "prepare":
        request |= {"local_root": str(folder / "staging"), "timeout_seconds": 1800}
    (folder / "request.json").write_text(json.dumps(request))
    command = [sys.executable, "-m", "opguard.tools", action, "--request", str(folder / "request.json")]
    env = {**os.environ, "PYTHONPATH": os.environ["OPGUARD_FOLDER"], "HOME": str(folder)}
    done = subprocess.run(command, cwd=job, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"OpGuard's {action} failed: {done.stdout}{done.stderr}")
    return json.loads(done.stdout)["result"]


def _count_calls(capture: Path) -> int:
    count = 0
    for path in capture.rglob("*.tar"):
        with tarfile.open(path) as bundle:
            files = filter(None, map(bundle.extractfile, bundle.getmembers()))
            count += sum(line.startswith(b'{"counter"') for file in files for line in file)
    return count


def costs(turns: Sequence[tuple[Shape, int]]) -> list[str]:
    """For each shape and the steps of its turn, the ratio to a plain step. Empty if OpGuard is not there."""
    if not os.environ.get("OPGUARD_FOLDER"):
        return []
    with tempfile.TemporaryDirectory() as name:
        folder, job = Path(name), Path(name, "job")
        job.mkdir()
        source = Path(__file__).resolve().with_name("llama.py")
        shutil.copy(source, job)
        (job / "job.py").write_text(JOB)
        shapes = [(dataclasses.asdict(shape), steps) for shape, steps in turns]
        # All shapes make the same calls, so one finds them.
        (job / "turns.json").write_text(json.dumps([str(source), 1, [(shapes[0][0], 1)]]))
        plan = _ask(folder, "prepare", discovery=_ask(folder, "discover"))
        (job / "turns.json").write_text(json.dumps([str(source), ROUNDS, shapes]))
        _ask(folder, "trace", plan=plan)
        calls = _count_calls(folder / "trace") // sum((1 + ROUNDS) * steps for _, steps in shapes)
        return [f"{ratio:.2f}x, {calls} calls" for ratio in json.loads((job / "ratios.json").read_text())]
