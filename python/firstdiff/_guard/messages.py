"""The text of the guard's warnings and errors, and the class that delivers it."""

import warnings
from collections.abc import Iterable, Sequence

from .agreement import Plan, group_by
from .drift import Drift, ReplicaDriftWarning

_MOST_NAMES = 12
_MOST_LINES = 8


def format_list(items: Iterable[object]) -> str:
    words = list(dict.fromkeys(map(str, items)))
    rest = len(words) - _MOST_NAMES
    return ", ".join(words[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {format_list(ranks)}"


def _describe_ranks(drift: Drift) -> str:
    rest = format_ranks([rank for rank in drift.ranks if rank not in drift.odd_ranks])
    odd, differ = format_ranks(drift.odd_ranks), "differs" if len(drift.odd_ranks) == 1 else "differ"
    if drift.has_majority:
        return f"{odd} on host {format_list(drift.odd_hosts)} {differ} from the majority, {rest}"
    return f"{odd} {differ} from {rest}, with no majority"


def _describe_group(drifts: Sequence[Drift]) -> list[str]:
    first = drifts[0]
    lines = [f"  {_describe_ranks(first)}" + (f"; repaired from rank {first.source}" if first.is_repaired else "")]
    if parameters := [drift.name for drift in drifts if drift.state is None]:
        lines.append(f"    parameters: {format_list(parameters)}")
    if states := [drift for drift in drifts if drift.state is not None]:
        owners = [drift.name for drift in states]
        whose = "the same" if set(owners) == set(parameters) else format_list(owners)
        lines.append(f"    optimizer state: {format_list(drift.state for drift in states)} of {whose}")
    return [*lines, f"    why they must agree: {first.reason}"]


def describe_drifts(drifts: Sequence[Drift], when: str, advice: Sequence[str]) -> str:
    groups = group_by(drifts, lambda drift: (drift.ranks, drift.odd_ranks, drift.reason, drift.is_repaired))
    lines = [f"replicas differ {when}, in {format_count(len({drift.name for drift in drifts}), 'parameter')}"]
    for group in groups[:_MOST_LINES]:
        lines += _describe_group(group)
    if len(groups) > _MOST_LINES:
        lines.append(f"  and in {format_count(len(groups) - _MOST_LINES, 'more group')} of ranks")
    return "\n".join([*lines, *(f"  {sentence}" for sentence in advice)])


def describe_plan(plan: Plan, ranks: int, every: int) -> str:
    reasons: dict[str, str] = {}
    for agreement in plan.agreements:
        for _, name in agreement.members:
            reasons.setdefault(name, agreement.reason)
    interval = "step" if every == 1 else f"{every} steps"
    lines = [f"checking {format_count(len(reasons), 'replicated parameter')} on {ranks} ranks, every {interval}"]
    lines += [f"  {len(names)} because {reasons[names[0]]}" for names in group_by(reasons, reasons.get)]
    if plan.assumed_shards:
        lines.append(f"  taken for shards on some ranks, though they start equal: {format_list(plan.assumed_shards)}")
    return "\n".join(lines)


class Reporter:
    """Uses Python's warnings, as suits a guard in the job's own code. `overrides` are the options to suggest."""

    overrides = ("replicas={PATTERN: 'none'}", "replicas={PATTERN: 'all'}")

    def announce(self, plan: str) -> None:
        """What will be checked."""

    def warn(self, message: str, is_shared: bool = True) -> None:
        """`is_shared` means that every rank is saying the same."""
        warnings.warn(message, ReplicaDriftWarning, stacklevel=2)
