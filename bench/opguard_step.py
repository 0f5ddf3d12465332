"""The steps of llama.py under OpGuard, whose folder OPGUARD_FOLDER names.

OpGuard rewrites source files. Its automation protocol keeps to those in the job's folder, so that is a copy here, and
PyTorch is left alone. It then sees the calls that llama.py makes, and nothing inside backward or the optimizer.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llama import Shape

STEPS = 3
# The pause lets OpGuard's thread write what the steps have queued.
JOB = """
import json, pathlib, time, torch, llama
torch.set_num_threads(1)
seconds = []
for shape, steps in json.loads(pathlib.Path("shapes.json").read_text()):
    training = llama.Training(llama.Shape(**shape))
    for count in (1, steps):
        start = time.process_time()
        for _ in range(count):
            training.step()
        time.sleep(1)
    seconds.append((time.process_time() - start) / steps)
pathlib.Path("seconds.json").write_text(json.dumps(seconds))
"""


def _ask(folder: Path, action: str, **request: Any) -> Any:
    job = folder / "job"
    workload = {"cwd": str(job), "launcher": [sys.executable], "script": str(job / "job.py"), "args": [], "ranks": [0]}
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


def costs(turns: Sequence[tuple[Shape, int]]) -> list[float]:
    """For each shape, with the steps of its turn, the ratio to a plain step. Empty if OpGuard is not there."""
    if not os.environ.get("OPGUARD_FOLDER"):
        return []
    with tempfile.TemporaryDirectory() as name:
        folder, job = Path(name), Path(name, "job")
        job.mkdir()
        shutil.copy(Path(__file__).with_name("llama.py"), job)
        (job / "job.py").write_text(JOB)
        shapes = [(dataclasses.asdict(shape), STEPS * steps) for shape, steps in turns]
        # All shapes make the same calls, so one step finds them.
        (job / "shapes.json").write_text(json.dumps([(shapes[0][0], 1)]))
        plan = _ask(folder, "prepare", discovery=_ask(folder, "discover"))
        (job / "shapes.json").write_text(json.dumps(shapes))
        subprocess.run([sys.executable, "job.py"], cwd=job, check=True)
        plain = json.loads((job / "seconds.json").read_text())
        _ask(folder, "trace", plan=plan)
        traced = json.loads((job / "seconds.json").read_text())
    return [seconds / base for seconds, base in zip(traced, plain, strict=True)]
