"""What the guard and the cure say."""

from collections.abc import Iterable, Sequence

from .agreement import Plan, split
from .drift import Drift

_MOST_NAMES = 12
_MOST_LINES = 8


def listed(items: Iterable[object]) -> str:
    words = list(dict.fromkeys(map(str, items)))
    rest = len(words) - _MOST_NAMES
    return ", ".join(words[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ranks_named(ranks: Sequence[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {listed(ranks)}"


def _who(drift: Drift) -> str:
    rest = ranks_named([rank for rank in drift.ranks if rank not in drift.odd_ranks])
    odd, differ = ranks_named(drift.odd_ranks), "differs" if len(drift.odd_ranks) == 1 else "differ"
    if drift.has_majority:
        return f"{odd} on host {listed(drift.odd_hosts)} {differ} from the majority, {rest}"
    return f"{odd} {differ} from {rest}, with no majority"


def _entry(drifts: Sequence[Drift]) -> list[str]:
    first = drifts[0]
    lines = [f"  {_who(first)}" + (f"; repaired from rank {first.source}" if first.is_repaired else "")]
    if parameters := [drift.name for drift in drifts if drift.state is None]:
        lines.append(f"    parameters: {listed(parameters)}")
    if states := [drift for drift in drifts if drift.state is not None]:
        owners = [drift.name for drift in states]
        whose = "the same" if set(owners) == set(parameters) else listed(owners)
        lines.append(f"    optimizer state: {listed(drift.state for drift in states)} of {whose}")
    return [*lines, f"    why they must agree: {first.reason}"]


def describe_drifts(drifts: Sequence[Drift], when: str, advice: Sequence[str]) -> str:
    entries = split(drifts, lambda drift: (drift.ranks, drift.odd_ranks, drift.reason, drift.is_repaired))
    lines = [f"replicas differ {when}, in {counted(len({drift.name for drift in drifts}), 'parameter')}"]
    for entry in entries[:_MOST_LINES]:
        lines += _entry(entry)
    if len(entries) > _MOST_LINES:
        lines.append(f"  and in {counted(len(entries) - _MOST_LINES, 'more group')} of ranks")
    return "\n".join([*lines, *(f"  {sentence}" for sentence in advice)])


def describe_plan(plan: Plan, ranks: int, every: int) -> str:
    reasons: dict[str, str] = {}
    for agreement in plan.agreements:
        for _, name in agreement.members:
            reasons.setdefault(name, agreement.reason)
    pace = "step" if every == 1 else f"{every} steps"
    lines = [f"checking {counted(len(reasons), 'replicated parameter')} on {ranks} ranks, every {pace}"]
    lines += [f"  {len(names)} because {reasons[names[0]]}" for names in split(reasons, reasons.get)]
    if plan.doubted:
        lines.append(f"  taken for shards on some ranks, though they start equal: {listed(plan.doubted)}")
    return "\n".join(lines)
