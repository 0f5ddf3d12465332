"""A guard's settings, with the user's own rules for which ranks must agree. Nothing here needs torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, get_args

from .._report import Error

OnDrift = Literal["raise", "warn", "repair"]


class Rule(NamedTuple):
    pattern: str
    # None stands for one group of all ranks.
    groups: tuple[tuple[int, ...], ...] | None

    def group_of(self, rank: int, all_ranks: Sequence[int]) -> Sequence[int]:
        return all_ranks if self.groups is None else next((group for group in self.groups if rank in group), ())


def make_rule(pattern: str, replicas: Any) -> Rule:
    """`replicas` is "all", "none", a text such as "0,1/2,3", lists of ranks, or this rank's process group."""
    if isinstance(replicas, str) and replicas in ("all", "none"):
        return Rule(pattern, None if replicas == "all" else ())
    if hasattr(replicas, "group_name"):
        import torch.distributed as dist

        return Rule(pattern, (tuple(dist.get_process_group_ranks(replicas)),))
    try:
        lists = [part.split(",") for part in replicas.split("/")] if isinstance(replicas, str) else replicas
        groups = tuple(tuple(int(rank) for rank in group) for group in lists)
    except (TypeError, ValueError):
        groups = ()
    ranks = [rank for group in groups for rank in group]
    if not ranks or min(ranks) < 0 or len(set(ranks)) < len(ranks):
        raise Error(
            f"the replicas of {pattern!r} are given as {replicas!r}; write 'all', 'none', a process group, "
            "or groups of ranks that name no rank twice, such as [[0, 1], [2, 3]]"
        )
    return Rule(pattern, groups)


def make_rules(replicas: Mapping[str, Any] | None) -> list[Rule]:
    if not isinstance(replicas, Mapping | None):
        raise Error(f"replicas is a {type(replicas).__name__}; pass a dict, such as {{'*.norm.*': 'all'}}")
    return [make_rule(pattern, groups) for pattern, groups in (replicas or {}).items()]


def check_ties(ties: Sequence[Sequence[str]]) -> None:
    if not all(isinstance(tie, (list, tuple)) and all(isinstance(name, str) for name in tie) for tie in ties):
        raise Error(f"tied={ties!r} is no list of ties; write it as [('embed.weight', 'head.weight')]")


def rule_for(name: str, rules: Sequence[Rule]) -> Rule | None:
    """The last that matches."""
    return next((rule for rule in reversed(rules) if matches(name, [rule.pattern])), None)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A name that two models share has "of model 1" after it, which a pattern may leave out."""
    spellings = name, name.partition(" of ")[0]
    return any(pattern in spellings or any(fnmatchcase(each, pattern) for each in spellings) for pattern in patterns)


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
        check_ties(self.ties)
        if not isinstance(timeout, (int, float)) or not 0 < timeout < 1e9:
            raise Error(f"timeout={timeout!r} is no number of seconds; give one above 0 and under 1e9")
