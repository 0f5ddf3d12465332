"""The user's own word on which ranks must agree."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .._report import Error


class Rule(NamedTuple):
    pattern: str
    # None stands for one group of all ranks.
    groups: tuple[tuple[int, ...], ...] | None

    def group_of(self, rank: int, everyone: Sequence[int]) -> Sequence[int]:
        return everyone if self.groups is None else next((group for group in self.groups if rank in group), ())


def make_rule(pattern: str, who: Any) -> Rule:
    """`who` is "all", "none", a text such as "0,1/2,3", lists of ranks, or this rank's process group."""
    if isinstance(who, str) and who in ("all", "none"):
        return Rule(pattern, None if who == "all" else ())
    if hasattr(who, "group_name"):
        import torch.distributed as dist

        return Rule(pattern, (tuple(dist.get_process_group_ranks(who)),))
    try:
        lists = [part.split(",") for part in who.split("/")] if isinstance(who, str) else who
        groups = tuple(tuple(int(rank) for rank in group) for group in lists)
    except (TypeError, ValueError):
        groups = ()
    ranks = [rank for group in groups for rank in group]
    if not ranks or min(ranks) < 0 or len(set(ranks)) < len(ranks):
        raise Error(
            f"the replicas of {pattern!r} are given as {who!r}; write 'all', 'none', a process group, "
            "or groups of ranks that name no rank twice, such as [[0, 1], [2, 3]]"
        )
    return Rule(pattern, groups)


def rule_for(name: str, rules: Sequence[Rule]) -> Rule | None:
    """The last that matches."""
    return next((rule for rule in reversed(rules) if matches(name, [rule.pattern])), None)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A name that two models share has "of model 1" after it, which a pattern may leave out."""
    spellings = name, name.partition(" of ")[0]
    return any(pattern in spellings or any(fnmatchcase(each, pattern) for each in spellings) for pattern in patterns)
