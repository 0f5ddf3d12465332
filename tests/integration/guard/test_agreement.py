"""Who must agree, and the sum that checks it, on made-up jobs of any shape."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from firstdiff._guard.agreement import Agreement, Gradient, ParamInfo, Role, infer_agreements
from firstdiff._guard.drift import Checksum, Value, comparisons, find_drift

quick = settings(max_examples=60, derandomize=True, deadline=None)
sizes = st.integers(1, 3)


def gradient(*identity):
    digest = hash(identity)
    return Gradient(digest, [digest >> bit & 1 or -1 for bit in range(16)])


def hand_written(stages, copies, shards, seed_by_stage):
    """Yields each note with what its true replicas have in common."""
    for rank, (stage, _, shard) in enumerate(itertools.product(range(stages), range(copies), range(shards))):
        for number, (name, signature, is_constant, is_cut, role) in enumerate(
            [
                ("up.weight", "f[6, 4]", False, True, Role.OTHER),
                ("up.bias", "f[6]", True, True, Role.OTHER),
                ("down.weight", "f[4, 6]", False, True, Role.OTHER),
                ("down.bias", "f[4]", True, False, Role.OTHER),
                ("adapter.weight", "f[2, 6]", True, True, Role.OTHER),
                ("norm.weight", "f[4]", True, False, Role.NORM),
            ]
        ):
            truth = number, stage, shard * is_cut
            start = 0 if is_constant else hash((number, stage * seed_by_stage, shard))
            fields = {"is_constant": is_constant, "is_vector": "," not in signature, "role": role, "model": "0"}
            yield (
                ParamInfo(
                    rank, name, signature, start, module=name.partition(".")[0], gradient=gradient(*truth), **fields
                ),
                truth,
            )


def neighbours(stages, width):
    return {rank: [rank - width, rank + width] for rank in range(stages * width)}


@quick
@given(sizes, sizes, sizes, st.booleans(), st.randoms())
def test_no_agreement_joins_two_shards_or_stages(stages, copies, shards, seed_by_stage, random):
    job = list(hand_written(stages, copies, shards, seed_by_stage))
    truths = {(info.rank, info.name): truth for info, truth in job}
    infos = [info for info, _ in job]
    plan = infer_agreements(infos, neighbours(stages, copies * shards))
    assert all(len({truths[member] for member in agreement.members}) == 1 for agreement in plan.agreements)
    if copies > 1:
        assert {member for agreement in plan.agreements for member in agreement.members} == set(truths)
    random.shuffle(infos)
    assert infer_agreements(infos, neighbours(stages, copies * shards)) == plan


@quick
@given(sizes, st.integers(2, 3))
def test_whole_vectors_are_checked_across_the_shards(copies, shards):
    plan = infer_agreements([info for info, _ in hand_written(1, copies, shards, True)], neighbours(1, copies * shards))
    widest = {agreement.members[0][1] for agreement in plan.agreements if len(agreement.members) == copies * shards}
    assert widest == {"norm.weight", "down.bias"}


def test_a_declared_tie_pairs_like_ranks():
    infos = [ParamInfo(rank, "embed" if rank < 2 else "head", "f[3, 3]", rank, model="0") for rank in range(4)]
    plan = infer_agreements(infos, dict.fromkeys(range(4), ()), [("embed", "head")])
    assert [each.members for each in plan.agreements] == [((0, "embed"), (2, "head")), ((1, "embed"), (3, "head"))]


@quick
@given(st.integers(2, 8), st.data())
def test_the_terms_cancel_exactly_when_all_replicas_agree(ranks, data):
    groups = data.draw(st.lists(st.sets(st.integers(0, ranks - 1), min_size=2), min_size=1, max_size=5))
    agreements = [Agreement(tuple((r, str(n)) for r in sorted(group)), "", True, 0) for n, group in enumerate(groups)]
    digests_by_rank = {rank: {} for rank in range(ranks)}
    for agreement in agreements:
        usual = data.draw(st.integers(0, 2**64 - 1))
        for rank, name in agreement.members:
            digests_by_rank[rank][name] = {
                "": Value("f", usual ^ data.draw(st.sampled_from([0] * 6 + [1, 2**63])), True)
            }
    compared = list(comparisons(agreements, digests_by_rank))
    total = 0
    for rank, rank_digests in digests_by_rank.items():
        balance = Checksum(rank, compared)
        total += balance.term([rank_digests[name][key].digest for name, key in balance.tensors])
    hosts = dict.fromkeys(digests_by_rank, "")
    assert (total == 0) == all(find_drift(comparison, digests_by_rank, hosts) is None for comparison in compared)
