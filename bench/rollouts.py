"""What tokens add to a recording, and how `firstdiff rollouts` grows with their number."""

import importlib
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from analysis import measure_command
from llama import Shape, Training
from timing import cpu_seconds, median_ratio, print_table, take_turns
from training import CASES

import firstdiff

# Ten times the generated tokens: by longer texts, by more of them, and by more steps.
JOBS = {
    "longer": ((20, 100, 1), (20, 1000, 1)),
    "wider": ((20, 100, 1), (200, 100, 1)),
    "more steps": ((20, 100, 1), (20, 100, 10)),
}
MOST_GROWTH = 12
STEPS_IN_TURN = 2


def _roll_out(rows: int, new: int, steps: int) -> None:
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, pad_token_id=0, eos_token_id=None, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.SGD(model.parameters())
    for prompts in torch.randint(1, 256, (steps, rows, 8)):
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new, do_sample=True)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _analyze(run: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    cost = measure_command(run, words="rollouts")
    if cost.report["verdict"] != "identical":
        raise RuntimeError(f"a healthy job did not pass: {cost.report}")
    return cost.cpu_seconds, cost.megabytes


def _growth(folder: Path, rounds: int, misses: list[str]) -> list[dict[str, str]]:
    rows = []
    for name, sizes in JOBS.items():
        runs = [folder / "-".join(map(str, size)) for size in sizes]
        for run, size in zip(runs, sizes, strict=True):
            if not run.exists():
                with firstdiff.record(run):
                    _roll_out(*size)
        small, large = (min(_analyze(run) for _ in range(rounds)) for run in runs)
        time, memory = (large[i] / small[i] for i in range(2))
        rows.append(
            {
                "20,000 tokens by": name,
                "seconds": f"{large[0]:.2f}",
                "MB": f"{large[1]:.0f}",
                "time": f"{time:.1f}x",
                "memory": f"{memory:.1f}x",
            }
        )
        if max(time, memory) > MOST_GROWTH:
            misses.append(f"rollouts, {name}: {time:.1f}x the time and {memory:.1f}x the memory, over {MOST_GROWTH}x")
    return rows


def _cost(folder: Path, shape: Shape, rounds: int) -> dict[str, str]:
    training = Training(shape)
    sizes: dict[str, float] = {}

    def turn(setting: str) -> float:
        os.environ["FIRSTDIFF_TOKENS"] = setting
        run = Path(tempfile.mkdtemp(dir=folder)) / "run"
        with firstdiff.record(run):
            training.step()
            seconds = cpu_seconds(training.step, STEPS_IN_TURN)
        sizes[setting] = sum(file.stat().st_size for file in run.glob("process-*")) / (STEPS_IN_TURN + 1) / 1000
        return seconds

    times = take_turns({setting: partial(turn, setting) for setting in "01"}, rounds)
    del os.environ["FIRSTDIFF_TOKENS"]
    ratio = median_ratio(times["1"], times["0"])
    return {
        "width": str(shape.width),
        "time": f"{ratio:.3f}x",
        "kB without": f"{sizes['0']:.0f}",
        "kB with": f"{sizes['1']:.0f}",
    }


def run(rounds: int) -> list[str]:
    misses: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "A recorded step with tokens, over one without",
            [_cost(Path(folder), case.shape, rounds) for case in CASES[:2]],
        )
        print_table("`rollouts` on 20,000 generated tokens, over 2,000", _growth(Path(folder), rounds, misses))
    return misses
