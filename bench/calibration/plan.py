"""Which pairs of runs make up a corpus, and where they are kept. It needs no torch.

A job is a model with its data and optimizer. Its reference run is side A of every pair of that job. Side B is a twin:
the same mathematics, computed in another way. A faulty pair is a healthy one whose twin also has a gain planted in it.
"""

import hashlib
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

PRECISIONS = ("float32", "bfloat16", "autocast")
SIZES = (1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
TARGET_SIZE = {"float32": 1e-4, "bfloat16": 1e-2, "autocast": 1e-2}
TARGET_SIZE_SHARE = 0.6

# A part is recorded by one command. These are their shares of the pairs.
PARTS = {"single": 0.65, "ranks": 0.125, "pretrained": 0.017, "inductor": 0.042, "unseen": 0.166}
PRETRAINED = {"distilgpt2": "distilbert/distilgpt2", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}

# BatchNorm's statistics depend on how the batch is split, so that model has no twin that splits it.
TWINS: dict[str, dict[str, tuple[str, ...]]] = {
    "single": {
        "decoder": ("kernel", "accumulation", "rewrite"),
        "encoder": ("kernel", "accumulation", "rewrite"),
        "convolutional": ("kernel", "rewrite"),
        "recurrent": ("kernel", "accumulation", "rewrite"),
        "experts": ("kernel", "accumulation", "rewrite"),
    },
    "ranks": {
        "decoder": ("fsdp2", "tensor_parallel"),
        "encoder": ("fsdp2", "tensor_parallel"),
        "recurrent": ("fsdp2",),
        "experts": ("fsdp2", "tensor_parallel"),
    },
    "pretrained": {"distilgpt2": ("kernel", "accumulation")},
    "inductor": {"decoder": ("inductor",)},
    # No threshold is set on these.
    "unseen": {
        "vit": ("kernel", "accumulation"),
        "bart": ("kernel", "accumulation"),
        "olmoe": ("kernel", "accumulation"),
        "mamba": ("accumulation",),
        "minilm": ("kernel", "accumulation"),
    },
}


@dataclass(frozen=True)
class Job:
    architecture: str
    precision: str
    optimizer: str
    steps: int
    seed: int  # of the weights and the data
    shape_seed: int  # of the sizes


@dataclass(frozen=True)
class Gain:
    """An opaque kernel on one module's output. In one step it multiplies the output, or its gradient, by 1 + size."""

    position: float  # which of the leaf modules, from 0 up to 1
    size: float = 0.0
    direction: str = "forward"
    step: int = 0


@dataclass(frozen=True)
class Run:
    job: Job
    twin: str = "reference"
    gain: Gain | None = None

    @property
    def reference(self) -> "Run":
        return Run(self.job)

    def folder(self, corpus: Path) -> Path:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return corpus / f"{self.job.architecture}-{self.job.precision}-{self.twin}-{digest}"

    def outcome(self, corpus: Path) -> Path:
        """What the run learned about its gain. It is written last, so it also says that the run is whole."""
        return self.folder(corpus).with_suffix(".json")


def _steps(architecture: str, number: int, chance: random.Random) -> int:
    if architecture in PRETRAINED:
        return chance.randint(1, 2)
    # 13 and 29 share no factor with the number of architectures or precisions, so the long runs visit them all.
    return 50 if number % 29 == 10 else 20 if number % 13 == 6 else chance.randint(2, 5)


def _healthy_runs(part: str, seed: int) -> Iterator[Run]:
    chance = random.Random(f"healthy {part} {seed}")
    combinations = itertools.cycle(itertools.product(TWINS[part], PRECISIONS))
    for number, (architecture, precision) in enumerate(combinations):
        job_seed = chance.getrandbits(31)
        shape_seed = 0 if part == "inductor" else job_seed  # other sizes would be compiled again
        optimizer = chance.choice(("adamw", "sgd"))
        job = Job(architecture, precision, optimizer, _steps(architecture, number, chance), job_seed, shape_seed)
        for twin in TWINS[part][architecture]:
            # The kernel is in some healthy twins too, so that its presence gives no fault away.
            yield Run(job, twin, Gain(chance.random()) if chance.random() < 0.4 else None)


def _with_fault(run: Run, chance: random.Random) -> Run:
    size = TARGET_SIZE[run.job.precision]
    if chance.random() >= TARGET_SIZE_SHARE:
        size = chance.choice([other for other in SIZES if other != size])
    direction = chance.choice(("forward", "backward"))
    return replace(run, gain=Gain(chance.random(), size, direction, chance.randrange(run.job.steps)))


@dataclass(frozen=True)
class Corpus:
    folder: Path
    seed: int
    healthy: int
    faults: int

    def twins(self, part: str) -> list[Run]:
        """Side B of each pair of a part."""
        healthy_count, fault_count = (round(count * PARTS[part]) for count in (self.healthy, self.faults))
        healthy = list(itertools.islice(_healthy_runs(part, self.seed), max(healthy_count, 1)))
        chance = random.Random(f"faults {part} {self.seed}")
        weights = [min(1, 5 / run.job.steps) for run in healthy]  # long runs cost more, and get fewer faults
        faulty = [_with_fault(run, chance) for run in chance.choices(healthy, weights, k=fault_count)]
        return sorted(healthy + faulty, key=lambda run: [other.job for other in healthy].index(run.job))

    def is_recorded(self, run: Run) -> bool:
        return run.outcome(self.folder).exists() and run.reference.outcome(self.folder).exists()

    def _pair(self, part: str, run: Run) -> dict[str, Any]:
        outcome = json.loads(run.outcome(self.folder).read_text())
        fault = None
        if run.gain and run.gain.size:
            fault = {"size": run.gain.size, "direction": run.gain.direction, "step": run.gain.step, **outcome}
        return {
            "a": str(run.reference.folder(self.folder)),
            "b": str(run.folder(self.folder)),
            "part": part,
            **asdict(run.job),
            "twin": run.twin,
            "opaque_kernel": outcome["modules"],
            "fault": fault,
        }

    def write_manifest(self) -> list[dict[str, Any]]:
        """Lists the pairs that are recorded so far in pairs.json, and returns them."""
        pairs = [self._pair(part, run) for part in PARTS for run in self.twins(part) if self.is_recorded(run)]
        draft = self.folder / "pairs.json.new"
        draft.write_text(json.dumps(pairs, indent=1))
        draft.replace(self.folder / "pairs.json")
        return pairs
