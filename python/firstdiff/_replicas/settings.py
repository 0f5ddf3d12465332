"""A guard's settings, and the ways in which it speaks up. Nothing here needs torch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from .._report import Error
from .drift import Drift
from .rules import Rule

OnDrift = Literal["raise", "warn", "repair"]


class ReplicaDriftError(Error, RuntimeError):
    """Replicas differ. Every rank raises it at the same check."""

    def __init__(self, message: str, drifts: Sequence[Drift] = ()) -> None:
        super().__init__(message)
        self.drifts = list(drifts)


class ReplicaDriftWarning(UserWarning):
    """Replicas differ or have been repaired, or the guard cannot check them."""


@dataclass(frozen=True)
class Settings:
    every: int
    on_drift: OnDrift
    rules: Sequence[Rule]
    ties: Sequence[Sequence[str]]
    timeout: float
    # The ranks that take part, if not all.
    ranks: Sequence[int] | None = None

    def __post_init__(self) -> None:
        every: Any = self.every
        timeout: Any = self.timeout
        if not isinstance(every, int) or isinstance(every, bool) or every < 1:
            raise Error(f"every={every!r} is no number of steps; give a whole number from 1")
        if self.on_drift not in get_args(OnDrift):
            raise Error(f"on_drift={self.on_drift!r} is unknown; give 'raise', 'warn' or 'repair'")
        if not all(isinstance(tie, (list, tuple)) and all(isinstance(name, str) for name in tie) for tie in self.ties):
            raise Error(f"tied={self.ties!r} is no list of ties; write it as [('embed.weight', 'head.weight')]")
        if not isinstance(timeout, (int, float)) or not 0 < timeout < 1e9:
            raise Error(f"timeout={timeout!r} is no number of seconds; give one above 0 and under 1e9")


class Voice:
    """That of a guard in the job's own code."""

    overrides = ("replicas={PATTERN: 'none'}", "replicas={PATTERN: 'all'}")

    def announce(self, plan: str) -> None:
        """What will be checked."""

    def warn(self, message: str, is_shared: bool = True) -> None:
        """`is_shared` means that every rank is saying the same."""
        warnings.warn(message, ReplicaDriftWarning, stacklevel=2)
