"""Known issues beside the findings of real runs, and users' own catalogues."""

import operator
import random
import sys
import types

import pytest
import torch
from packaging.version import Version
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import firstdiff
from support.jobs import report, run

OURS = """\
[half-scale]
url = https://example.org/7
op = mul
cause = argument
summary = The scale
  is halved.
test = Print the scale.
workaround = Double it.
"""


def train(forward, model=None):
    torch.manual_seed(0)
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD([*layer.parameters(), *(model.parameters() if model else ())], lr=0.1)
    forward(layer(torch.randn(6, 4))).square().sum().backward()
    optimizer.step()


def scaled(scale):
    train(lambda x: x * scale)


@pytest.fixture
def runs(recorded):
    return recorded(scaled, 0.5), recorded(scaled, 0.25)


@pytest.fixture
def catalogue(tmp_path):
    def write(text):
        path = tmp_path / "ours.ini"
        path.write_text(text)
        return path

    return write


def sources(found):
    assert found.verdict == "diverged"
    return [hypothesis.source.rpartition("/")[2] for hypothesis in found.hypotheses]


def test_a_batch_norm_under_checkpointing_names_its_issue(recorded):
    def job(is_checkpointed):
        norm = nn.BatchNorm1d(4)
        train(lambda x: checkpoint(norm, x, use_reentrant=False) if is_checkpointed else norm(x), norm)

    assert sources(firstdiff.diff(recorded(job, False), recorded(job, True))) == ["96136"]


def test_a_draw_by_a_loader_names_its_issue_and_another_draw_does_not(recorded):
    def job(before):
        train(lambda x: (before(), nn.functional.dropout(x))[1])

    plain = recorded(job, lambda: None)
    assert sources(firstdiff.diff(plain, recorded(job, lambda: list(DataLoader(range(2)))))) == ["11062"]
    assert sources(firstdiff.diff(plain, recorded(job, lambda: torch.rand(1)))) == []


def test_a_catalogue_comes_by_option_or_by_variable(runs, catalogue):
    path = catalogue(OURS)
    assert report("diff", *runs)["hypotheses"] == []
    (hypothesis,) = report("diff", *runs, "--catalogue", path, "--catalogue", path)["hypotheses"]
    assert hypothesis.pop("summary").startswith("The scale is halved. This known issue is unproven")
    assert hypothesis == {"test": "Print the scale.", "source": "https://example.org/7", "workaround": "Double it."}
    text = run("firstdiff", "diff", *runs, env={"FIRSTDIFF_CATALOGUE": f":{path}:"}).stdout
    assert "Hypotheses (unproven):\n  1. The scale is halved." in text
    assert "source: https://example.org/7" in text
    assert firstdiff.diff(runs[0], runs[0], catalogue=path).hypotheses == []


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_malformed_catalogue_stops_check_before_the_job_runs(tmp_path, catalogue, by_variable):
    path, mark = catalogue(OURS.replace("cause", "couse")), tmp_path / "ran"
    options, env = ([], {"FIRSTDIFF_CATALOGUE": str(path)}) if by_variable else (["--catalogue", path], {})
    done = run("firstdiff", "check", *options, "--", "touch", mark, env=env)
    assert done.returncode == 2
    assert f"{path}:4: unknown key 'couse'" in done.stderr
    assert not mark.exists()


def test_what_is_no_catalogue_is_refused(runs, tmp_path):
    (tmp_path / "wide.ini").write_text(OURS, encoding="utf-16")
    for name, says in [("absent.ini", "No such file"), (".", "regular file"), ("wide.ini", "UTF-8")]:
        with pytest.raises(firstdiff.Error, match=says):
            firstdiff.diff(*runs, catalogue=tmp_path / name)


def entry(name, package, versions):
    return f"[{name}]\nurl={name}\npackage={package}\nversions={versions}\ncause=argument\nsummary=s\ntest=t\n"


def add_module(monkeypatch, name, **attributes):
    module = types.ModuleType(name)
    vars(module).update(attributes)
    monkeypatch.setitem(sys.modules, name, module)


def test_lazy_and_namespaced_packages_have_versions(recorded, catalogue, monkeypatch):
    transformers = pytest.importorskip("transformers")
    add_module(monkeypatch, "space")
    add_module(monkeypatch, "space.core", __version__="0.12.0rc3")
    runs = recorded(scaled, 0.5), recorded(scaled, 0.25)
    entries = entry("lazy", "transformers", f"=={transformers.__version__}") + entry("spaced", "Space-Core", "<0.12")
    assert sources(firstdiff.diff(*runs, catalogue=catalogue(entries))) == ["lazy", "spaced"]


def random_version(draw):
    suffixes = (["a1", "b", ".rc2", "-alpha.2", "C1"], [".post1", "-2", "rev"], [".dev0", "dev3"])
    text = draw.choice(["", "", "", "v", "1!"]) + draw.choice(["1", "1.0", "1.0.0", "1.2", "1.10", "1.2.1"])
    return text + "".join(draw.choice(choices) for choices in suffixes if draw.random() < 0.4)


def test_versions_are_ordered_as_the_packaging_library_orders_them(recorded, catalogue, monkeypatch):
    draw = random.Random(0)
    signs = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
    versions = [random_version(draw) for _ in range(60)]
    for index, version in enumerate(versions):
        add_module(monkeypatch, f"made_up_{index}", __version__=version + draw.choice(["", "+cu130", "+git.1a"]))
    trials = [(index, draw.choice(list(signs)), bound) for index in range(len(versions)) for bound in versions]
    entries = "".join(entry(i, f"made-up-{index}", sign + bound) for i, (index, sign, bound) in enumerate(trials))
    found = firstdiff.diff(recorded(scaled, 0.5), recorded(scaled, 0.25), catalogue=catalogue(entries))
    holding = [trial for trial in trials if signs[trial[1]](Version(versions[trial[0]]), Version(trial[2]))]
    assert [trials[int(source)] for source in sources(found)] == holding
