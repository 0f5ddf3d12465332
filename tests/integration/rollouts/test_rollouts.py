"""The sampler of one run against its trainer."""

import copy
import re
from pathlib import Path

import pytest
import torch
from policy import PROMPT, VOCABULARY, WIDTH, Job, Policy, positions_of
from torch import nn

import firstdiff
from support import jobs

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def faults_of(report):
    return [finding for finding in report.raw["findings"] if finding["kind"] != "rounding"]


def check_fault(report, says, module=None, step=0):
    assert report.verdict == "diverged", str(report)
    (fault,) = faults_of(report)
    assert re.search(says, " ".join([fault["summary"], *fault["notes"]])), str(report)
    assert (fault["module"], fault["step"]) == (fault["module"] if module is None else module, step), str(report)


class Renamed(nn.Module):
    """The same model under other names, and with or without further modules."""

    def __init__(self, policy, has_more):
        super().__init__()
        self.e, self.p, self.h, self.last = policy.words, policy.places, policy.blocks, policy.head
        self.more = nn.Identity() if has_more else None

    words, places, blocks = (property(lambda self, name=name: getattr(self, name)) for name in "eph")
    forward = Policy.forward

    def head(self, x):
        return self.last(self.more(x) if self.more else x)


class OtherNames(Job):
    has_more = False

    def make_sampler(self):
        return Renamed(Policy().to(self.dtype), self.has_more).eval()

    def send_weights(self, step):
        for own, sent in zip(self.sampler.parameters(), self.trainer.parameters(), strict=True):
            own.detach().copy_(sent)


class OtherModules(OtherNames):
    has_more = True


class OneModel(Job):
    def make_sampler(self):
        return self.trainer


class ShortSampler(Job):
    def make_sampler(self):
        return super().make_sampler().bfloat16()


class NoCache(Job):
    def decode(self, ids, mask, cache):
        cache["ids"] = torch.cat([cache["ids"], ids], 1) if cache else ids
        return self.sampler(cache["ids"], mask, positions_of(mask))


class Microbatches(Job):
    def logits(self, ids, mask):
        return torch.cat([Job.logits(self, ids[rows], mask[rows]) for rows in ([3, 1], [2, 0])])[[3, 1, 2, 0]]


class WithReference(Job):
    def learn(self, ids, mask):
        with torch.no_grad():
            Policy(seed=len(self.optimizer.state) + 1).to(self.dtype)(ids, mask, positions_of(mask))
        super().learn(ids, mask)


@both_dtypes
@pytest.mark.parametrize(
    "job", [Job, OneModel, OtherNames, OtherModules, ShortSampler, NoCache, Microbatches, WithReference]
)
def test_a_healthy_job_differs_by_rounding(recorded, job, dtype):
    report = firstdiff.rollouts(recorded(job(dtype, steps=2)))
    assert report.verdict == "identical", str(report)
    tokens = report.raw["tokens"]
    assert (tokens["sequences"], tokens["compared"], tokens["unjudged"]) == (8, 2 * (4 * (PROMPT + 4) - 6), 0)
    assert tokens["largest_lag"] == 0


def test_the_sources_of_rounding_are_listed(recorded):
    report = firstdiff.rollouts(recorded(ShortSampler(steps=1)))
    assert report.raw["difference"] == "rounding"
    assert "aten::embedding in words rounds otherwise in another dtype" in " ".join(str(report).split())


class OtherPositions(Job):
    def logits(self, ids, mask):
        return self.trainer(ids, mask, torch.arange(ids.shape[1])[None]) / self.temperature


class PositionRepeats(Job):
    def decode(self, ids, mask, cache):
        return self.sampler(ids, mask, positions_of(mask)[:, -ids.shape[1] :] - int(bool(cache)), cache)


class TrainerLacksMask(Job):
    def logits(self, ids, mask):
        return self.trainer(ids, torch.ones_like(mask), positions_of(mask)) / self.temperature


class DecodingLacksMask(Job):
    def decode(self, ids, mask, cache):
        seen = torch.ones_like(mask) if cache else mask
        return self.sampler(ids, seen, positions_of(mask)[:, -ids.shape[1] :], cache)


class Dropout(Job):
    def send_weights(self, step):
        super().send_weights(step)
        self.trainer.blocks[1].drop.p = 0.1


class LostCacheEntry(Job):
    def decode(self, ids, mask, cache):
        if mask.shape[1] == PROMPT + 3:
            cache[self.sampler.blocks[1]][1][2, 3:6] = 0
        return super().decode(ids, mask, cache)


class NoTemperature(Job):
    def logits(self, ids, mask):
        return self.trainer(ids, mask, positions_of(mask))


class OtherEpsilon(Job):
    def send_weights(self, step):
        super().send_weights(step)
        self.sampler.blocks[1].norm.eps = 1e-6


class OtherFunction(Job):
    def make_sampler(self):
        sampler = super().make_sampler()
        sampler.blocks[0].drop = nn.Tanh()
        return sampler


class ScaledWeight(Job):
    def send_weights(self, step):
        super().send_weights(step)
        self.sampler.blocks[0].up.weight.detach().mul_(1.02)


class WeightLeftBehind(Job):
    def send_weights(self, step):
        sent = {name: value for name, value in self.trainer.state_dict().items() if name != "blocks.1.up.weight"}
        self.sampler.load_state_dict(sent, strict=False)


class ShortWeightLeftBehind(WeightLeftBehind, ShortSampler):
    pass


class KeptPrefix(OneModel):
    def prompts(self):
        return torch.arange(1, PROMPT + 1).repeat(self.rows, 1), torch.ones(self.rows, PROMPT, dtype=torch.long)

    def decode(self, ids, mask, cache):
        if not hasattr(self, "prefix"):
            self.prefix = {}
            super().decode(ids[:, :4], mask[:, :4], self.prefix)
        if not cache:
            cache.update(self.prefix)
            ids = ids[:, 4:]
        return super().decode(ids, mask, cache)


@pytest.mark.parametrize(
    ("job", "says", "module", "step"),
    [
        (OtherPositions, "gives token 0 of sequence 1 the position 0, and the trainer gives it 1", "places", 0),
        (PositionRepeats, "gives token 3 of sequence 3 the position 2, and the trainer gives it 3", "places", 0),
        (TrainerLacksMask, "The trainer attends to 1 more token", "blocks.0", 0),
        (DecodingLacksMask, "Only padded sequences differ", "blocks.0", 0),
        (Dropout, "The trainer applies dropout", "blocks.1.drop", 0),
        (LostCacheEntry, "from its cache.* first token 6 of sequence 2", "blocks.1", 0),
        (NoTemperature, "temperature of 0.7, and the trainer computes its own at 1", None, 0),
        (OtherEpsilon, "eps=1e-06 in the sampler and 1e-05 in the trainer", "blocks.1.norm", 0),
        (OtherFunction, "other values.* agree up to the output of blocks.0.up", None, 0),
        (ScaledWeight, "blocks.0.up.weight has other values", "blocks.0.up", 0),
        (WeightLeftBehind, "blocks.1.up.weight did not reach the sampler: it is that of step 0", "blocks.1.up", 1),
        (ShortWeightLeftBehind, "blocks.1.up.weight did not reach", "blocks.1.up", 1),
        (KeptPrefix, "weights of step 1, and reuses a cache that it filled with those of step 0", None, 1),
    ],
)
def test_a_fault_is_named(recorded, job, says, module, step):
    dtype = torch.float32 if job is ShortWeightLeftBehind else torch.bfloat16
    check_fault(firstdiff.rollouts(recorded(job(dtype, steps=2))), says, module, step)


@pytest.mark.parametrize("names", [OtherNames, OtherModules])
def test_a_fault_is_placed_under_other_names(recorded, names):
    class Faulty(names, LostCacheEntry):
        pass

    check_fault(firstdiff.rollouts(recorded(Faulty())), "from its cache", "blocks.1")


class Lagging(Job):
    def send_weights(self, step):
        self.sampler.load_state_dict(getattr(self, "sent", self.trainer.state_dict()))
        self.sent = copy.deepcopy(self.trainer.state_dict())


@pytest.mark.parametrize("rate", [1e-2, 1e-6])
def test_a_lag_is_reported_and_is_no_fault(recorded, rate):
    report = firstdiff.rollouts(recorded(Lagging(steps=4, rate=rate)))
    assert report.verdict == "identical", str(report)
    tokens = report.raw["tokens"]
    assert (tokens["largest_lag"], tokens["lagging_sequences"], tokens["unjudged"] > 0) == (1, 12, rate > 1e-3)


@pytest.mark.parametrize("rate", [1e-2, 1e-6])
def test_a_fault_shows_through_a_lag(recorded, rate):
    class Faulty(Lagging, TrainerLacksMask):
        def logits(self, ids, mask):
            return (TrainerLacksMask if self.optimizer.state else Job).logits(self, ids, mask)

    check_fault(firstdiff.rollouts(recorded(Faulty(rate=rate))), "a mask is missing", step=1)


def test_tokens_that_are_trained_on_for_several_steps_are_no_fault(recorded):
    class Epochs(OneModel):
        def learn(self, ids, mask):
            for _ in range(4):
                super().learn(ids, mask)

    report = firstdiff.rollouts(recorded(Epochs(steps=1)))
    assert (report.verdict, report.raw["tokens"]["largest_lag"]) == ("identical", 3), str(report)


def test_a_sampler_that_never_gets_weights_is_not_passed(recorded):
    class Frozen(Job):
        def send_weights(self, step):
            pass

    report = firstdiff.rollouts(recorded(Frozen()))
    assert report.verdict == "inconclusive"
    assert "keeps the weights of step 0" in faults_of(report)[0]["summary"]


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.experts, self.offset = nn.Linear(64, 8), nn.Parameter(torch.randn(8, 64)), None

    def forward(self, x):
        scores = self.scores(x)
        chosen = (scores if self.offset is None else scores + torch.tensor(self.offset)).topk(2).indices
        return x * self.experts[chosen].sum(-2)


class Experts(Job):
    offset = None

    def make_sampler(self):
        self.trainer.blocks[0].drop = Router()
        sampler = super().make_sampler().bfloat16()
        sampler.blocks[0].drop.offset = self.offset
        return sampler


def test_experts_that_rounding_flips_are_no_fault(recorded):
    report = firstdiff.rollouts(recorded(Experts(rows=48, steps=1)))
    assert report.verdict == "identical", str(report)
    assert any("chooses other experts" in finding.summary for finding in report.findings)


def test_experts_that_are_chosen_otherwise_are_one(recorded):
    class Biased(Experts):
        offset = (0.5, 0, 0, 0, 0, 0, 0, -0.5)

    check_fault(firstdiff.rollouts(recorded(Biased(rows=8))), "chooses other experts", "blocks.0.drop")


def test_a_sampler_in_a_process_of_its_own(tmp_path):
    script = Path(__file__).with_name("served.py")
    for fault in ("none", "restores"):
        jobs.record(tmp_path / fault, jobs.python(script, fault))
    healthy = firstdiff.rollouts(tmp_path / "none")
    assert (healthy.verdict, healthy.raw["tokens"]["sequences"]) == ("identical", 12), str(healthy)
    report = firstdiff.rollouts(tmp_path / "restores", html=tmp_path / "page.html", evidence=tmp_path / "packet.txt")
    check_fault(report, "of step 1, and overwrote it with that of step 0", step=1)
    assert "# restores" in str(report)
    assert "overwrote it" in " ".join(str(firstdiff.explain(tmp_path / "packet.txt")).split())

    (finding,) = firstdiff.diff(tmp_path / "none", tmp_path / "restores").raw["findings"]
    assert (finding["step"], finding["b"]["user_line"]["source"].endswith("# restores")) == (1, True)


def test_the_page_has_the_worst_sequence(recorded, tmp_path):
    report = firstdiff.rollouts(recorded(LostCacheEntry(steps=1)), html=tmp_path / "page.html")
    drawn = report.raw["tokens"]["map"]
    errors = dict(zip(drawn["layers"], drawn["errors"], strict=True))
    assert (drawn["sequence"], drawn["prompt"]) == (2, 4)
    assert max(errors["blocks.1.qkv"]) < 1e-5
    assert (
        [error > 1e-3 for error in errors["blocks.1.out"]]
        == [gap > 1e-3 for gap in drawn["gaps"]]
        == [False] * 6 + [True] * 2
    )


def train_on_text():
    job = Job()
    job.trainer = Policy()
    job.optimizer = torch.optim.SGD(job.trainer.parameters())
    job.learn(torch.randint(VOCABULARY, (2, 12)), torch.ones(2, 12, dtype=torch.long))


class Retokenized(Job):
    def learn(self, ids, mask):
        super().learn(torch.cat([ids[:, :PROMPT], ids[:, PROMPT:] // 2], 1), mask)


@pytest.mark.parametrize(
    ("job", "says"),
    [
        (lambda: nn.Linear(WIDTH, 2)(torch.ones(WIDTH)), "No module was seen to look up tokens"),
        (train_on_text, "No sampler was seen"),
        (Retokenized(), "No tokens that the sampler made went through the trainer"),
    ],
)
def test_a_run_without_rollouts_says_why(recorded, job, says):
    done = jobs.run_firstdiff("rollouts", recorded(job))
    assert done.returncode == 2
    assert says in " ".join(done.stdout.split())


def test_a_trace_without_tokens_says_so(recorded, monkeypatch):
    monkeypatch.setenv("FIRSTDIFF_TOKENS", "0")
    report = firstdiff.rollouts(recorded(Job(steps=1)))
    assert report.verdict == "inconclusive"
    assert "The trace has no tokens" in report.warnings[0]
