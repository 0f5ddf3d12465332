"""`--deterministic`: seeds and flags. The command sets the variables that must precede the process."""

import hashlib
import importlib
import itertools
import os
import random
from typing import Any

import torch


def _pin_numpy(seed: int) -> bool:
    try:
        numpy_random: Any = importlib.import_module("numpy.random")
    except ImportError:
        return False
    numpy_random.seed(seed)
    counter = itertools.count()

    def entropy(bits: int) -> int:
        """For default_rng() with no seed. A loader gives each worker and epoch another initial seed."""
        key = f"{torch.initial_seed()} {next(counter)}".encode()
        return int.from_bytes(hashlib.shake_256(key).digest(bits // 8), "little")

    numpy_random.bit_generator.randbits = entropy
    return True


def pin() -> str:
    """Returns a sentence that says what was pinned. Ranks get different seeds, as they would have had."""
    rank = os.environ.get("RANK", "")
    seed = int(rank) if rank.isdecimal() else 0
    random.seed(seed)
    torch.manual_seed(seed)
    has_numpy = _pin_numpy(seed)
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Filling new memory with NaN would make a read of it repeat, and so hide that it is a bug.
    importlib.import_module("torch.utils.deterministic").fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    return (
        f"seeded random{', numpy' if has_numpy else ''} and torch with the rank; turned on PyTorch's and cuDNN's "
        "deterministic algorithms, and turned off cuDNN's benchmark"
    )
