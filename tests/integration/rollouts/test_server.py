"""A server as the sampler. tests/integration/frameworks/test_sglang.py has a real one."""

import re

import pytest
import server
import torch
from policy import PROMPT
from server import Serving
from test_rollouts import both_dtypes, check_fault

import firstdiff
from support import jobs

TOKENS_OF_A_STEP = sum(PROMPT + Serving.new + row - 1 for row in range(Serving.rows))


def check_all_tokens(report, steps):
    """Two requests have one prompt, so a few tokens may be either's."""
    assert (report.verdict, report.raw["tokens"]["sequences"]) == ("identical", steps * Serving.rows), str(report)
    left_out = sum(int(re.match(r"(\d+) tokens were not compared", warning)[1]) for warning in report.raw["warnings"])
    assert report.raw["tokens"]["compared"] + left_out == steps * TOKENS_OF_A_STEP
    assert left_out < steps * TOKENS_OF_A_STEP / 4


@both_dtypes
def test_all_tokens_are_found_behind_a_prefix_cache(recorded, dtype):
    report = firstdiff.rollouts(recorded(Serving(dtype, steps=2)))
    check_all_tokens(report, steps=2)


@pytest.mark.parametrize("seed", range(4))
def test_requests_with_equal_tokens_are_not_mistaken_for_each_other(recorded, seed):
    class FewWords(Serving):
        def make_sampler(self):
            sampler = super().make_sampler()
            with torch.no_grad():
                self.trainer.head.bias[5:8] += 9
            torch.manual_seed(seed)
            return sampler

    report = firstdiff.rollouts(recorded(FewWords(steps=2, rows=6)))
    assert (report.verdict, report.raw["tokens"]["sequences"]) == ("identical", 12), str(report)


@pytest.mark.parametrize(
    ("fault", "says", "step"),
    [
        ({"stale": "blocks.1.qkv.k.weight"}, r"blocks\.1\.qkv\.k\.weight .* step 0", 1),
        ({"keeps_prefix": True}, "cache", 1),
        ({"server_temperature": 1.0}, "at a temperature of 1, and the trainer computes its own at 0.7", 0),
    ],
    ids=str,
)
def test_a_fault_is_named(recorded, fault, says, step):
    job = Serving(torch.bfloat16, steps=2, rate=1e-3)
    vars(job).update(fault)
    check_fault(firstdiff.rollouts(recorded(job)), says, step=step)


def test_a_server_that_is_killed_is_no_rank_and_loses_no_tokens(tmp_path):
    jobs.record(tmp_path / "run", jobs.python(server.__file__))
    report = firstdiff.rollouts(tmp_path / "run")
    check_all_tokens(report, steps=1)
    assert firstdiff.diff(tmp_path / "run", tmp_path / "run").verdict == "identical"
