"""`--tolerance auto`: rounding passes, across kernels, precisions and ports, and nothing else does."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firstdiff
from firstdiff.testing import assert_trains_identically
from support import jobs

WIDTH, WORDS = 32, 40
PRECISIONS = [torch.float32, torch.bfloat16]


class Block(nn.Module):
    def __init__(self, fused, eps=1e-5, gelu="none", gain=1.0, scale=None):
        super().__init__()
        self.fused, self.gelu, self.gain, self.scale = fused, gelu, gain, scale
        self.norm, self.qkv = nn.LayerNorm(WIDTH, eps), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def attend(self, q, k, v):
        if self.fused:
            heads = q[:, None], k[:, None], v[:, None]
            return F.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale)[:, 0]
        hidden = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
        return (q @ k.mT * WIDTH**-0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    def forward(self, x):
        x = x + self.attend(*self.qkv(self.norm(x)).chunk(3, -1))
        x = x + self.down(F.gelu(self.up(x), approximate=self.gelu))
        return x if self.gain == 1 else x * self.gain


def decoder(fused=False, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    layers = nn.Embedding(WORDS, WIDTH), Block(fused), Block(fused, **changes), nn.Linear(WIDTH, WORDS)
    return nn.Sequential(*layers).to(dtype)


def tokens(seed):
    return torch.randint(WORDS, (8, 17), generator=torch.Generator().manual_seed(seed))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())


def train(model, steps=3, rate=1e-3, parts=1, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for step in range(steps):
        for part in tokens(step).chunk(parts):
            (loss_of(model, part) / parts).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return model


@pytest.fixture
def compare(recorded):
    """Compares job(False) with job(True)."""

    def run(job, tolerance="auto", **options):
        return firstdiff.diff(recorded(job, False), recorded(job, True), tolerance=tolerance, **options)

    return run


def assert_rounding(report):
    assert (report.verdict, report.difference) == ("identical", "rounding"), str(report)
    assert {finding.kind for finding in report.findings} <= {"rounding"}


def only_fault(report):
    faults = [finding for finding in report.findings if finding.kind != "rounding"]
    assert (report.verdict, report.difference, len(faults)) == ("diverged", "fault", 1), str(report)
    return faults[0]


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_another_attention_kernel_is_rounding(compare, dtype):
    assert_rounding(compare(lambda new: train(decoder(new, dtype), steps=8)))


def test_accumulation_is_rounding(compare):
    assert_rounding(compare(lambda new: train(decoder(), parts=2 if new else 1)))


def test_without_a_tolerance_rounding_diverges_and_says_what_it_is(compare):
    report = compare(lambda new: train(decoder(new)), tolerance=None)
    assert (report.verdict, report.difference) == ("diverged", "rounding")
    assert "by rounding alone" in str(report)


def test_equal_runs_have_no_difference(compare):
    report = compare(lambda _: train(decoder()))
    assert (report.verdict, report.difference, report.findings) == ("identical", "none", [])


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    ("change", "module"),
    [({"eps": 1e-6}, "2.norm"), ({"gelu": "tanh"}, "2"), ({"gain": 1.02}, "2"), ({"scale": 0.18}, "2")],
    ids=str,
)
def test_a_small_fault_shows_behind_another_kernel(compare, dtype, change, module):
    fault = only_fault(compare(lambda new: train(decoder(new, dtype, **(change if new else {})))))
    assert (fault.step, fault.module) == (0, module)


def faults_of(report):
    return [(f.step, f.phase, f.module) for f in report.findings if f.kind != "rounding"]


def scale_gradient_of_output(module, gain):
    def hook(_module, _inputs, output):
        output.register_hook(lambda gradient: gradient * gain())

    module.register_forward_hook(hook)


class Towers(nn.Module):
    def __init__(self, left_gain, right_shift):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.left, self.right = Block(left_gain != 1, gain=left_gain), nn.Linear(WIDTH, WIDTH)
        if right_shift:
            self.right.register_forward_hook(lambda _module, _inputs, output: output.roll(right_shift, -1))

    def forward(self, tokens):
        x = self.words(tokens)
        return self.head(self.left(x) + self.right(x))


@pytest.mark.parametrize("boundaries", [False, True])
class TestEveryOrigin:
    def test_in_two_branches(self, compare, boundaries):
        report = compare(lambda new: train(Towers(1.2, 1) if new else Towers(1, 0)), boundaries=boundaries)
        assert faults_of(report) == [(0, "forward", "left"), (0, "forward", "right")], str(report)

    def test_in_forward_and_in_backward(self, compare, boundaries):
        def job(new):
            model = decoder(new, eps=1e-6 if new else 1e-5)
            if new:
                scale_gradient_of_output(model[1].down, lambda: 1.05)
            train(model)

        report = compare(job, boundaries=boundaries)
        assert faults_of(report) == [(0, "forward", "2.norm"), (0, "backward", "1.down")], str(report)

    def test_in_a_later_step(self, compare, boundaries):
        def job(new):
            model, steps = decoder(new, gain=1.0001 if new else 1), []
            scale_gradient_of_output(model[1].up, lambda: 1.2 if new and len(steps) == 2 else 1)
            train(model, 4, after_step=lambda: steps.append(1))

        report = compare(job, boundaries=boundaries)
        assert faults_of(report) == [(0, "forward", "2"), (2, "backward", "1.up")], str(report)

    def test_in_the_optimizer(self, compare, boundaries):
        def job(new):
            model = decoder(new, gain=1.1 if new else 1)
            optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
            for step in range(3):
                optimizer.param_groups[0]["lr"] = 2e-3 if new and step == 2 else 1e-3
                loss_of(model, tokens(step)).backward()
                optimizer.step()

        report = compare(job, boundaries=boundaries)
        assert [fault[:2] for fault in faults_of(report)] == [(0, "forward"), (2, "optimizer")], str(report)

    def test_but_not_what_python_makes_of_the_first(self, compare, boundaries):
        def job(new):
            model, weight = decoder(new, gain=1.1 if new else 1), 1.0
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(3):
                loss = loss_of(model, tokens(step))
                (loss * weight).backward()
                optimizer.step()
                weight = 1 / loss.item()

        assert faults_of(compare(job, boundaries=boundaries)) == [(0, "forward", "2")]


def test_a_module_that_is_called_twice_is_not_blamed_for_what_lies_between(compare):
    def job(new):
        torch.manual_seed(0)
        shared, middle = nn.Tanh(), nn.Linear(WIDTH, WIDTH)
        middle.register_forward_hook(lambda _module, _inputs, output: output * 1.05 if new else output)
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH), shared, middle, shared, nn.Linear(WIDTH, WORDS))
        train(model, parts=2 if new else 1)

    assert only_fault(compare(job)).module == "2"


def test_the_report_says_up_to_which_step_it_vouches(compare):
    """With so large a rate, training magnifies any rounding until the runs are unrelated."""
    report = compare(lambda new: train(decoder(new, torch.bfloat16), steps=30, rate=0.03))
    assert_rounding(report)
    step = report.raw["boundaries"]["vouched_until_step"]
    assert 0 < step < 29
    assert f"after step {step} rounding has grown" in str(report)


@pytest.mark.parametrize("tolerance", ["auto", 1e-5])
def test_a_scalar_shows_behind_a_kernel_where_no_module_can_be_paired(compare, tolerance):
    class Functions(nn.Module):
        def __init__(self, new):
            super().__init__()
            self.block, self.eps = Block(new), 1e-3 if new else 1e-5

        def forward(self, x):
            return F.layer_norm(self.block.attend(x, x, x), (WIDTH,), eps=self.eps)

    def job(new):
        torch.manual_seed(0)
        with torch.no_grad():
            Functions(new)(torch.randn(2, 16, WIDTH) / 4)

    assert "eps = 1e-05 against 0.001" in only_fault(compare(job, tolerance=tolerance)).summary


def test_what_adam_works_out_from_another_count_is_no_further_origin(compare):
    def job(new):
        model = decoder()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for step in range(3):
            loss_of(model, tokens(step)).backward()
            optimizer.step()
            for state in optimizer.state.values() if new and not step else ():
                state["step"].add_(5)

    only_fault(compare(job, boundaries=True))


def test_a_trial_pass_over_other_values_is_no_origin(compare):
    """A pipeline learns its shapes from such a pass, over memory that nothing has written."""

    def job(new):
        model = decoder(new)
        leftovers = (torch.randn(8, 16, WIDTH) * (1.001 if new else 1)).requires_grad_()
        output = model[1](leftovers)
        torch.autograd.grad(output, leftovers, torch.ones_like(output))
        train(model)

    assert_rounding(compare(job))


def test_another_weight_of_a_small_term_is_a_fault(compare):
    class Penalised(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight = weight

        def forward(self, x):
            return x + self.weight * x.square()

    fault = only_fault(
        compare(lambda new: train(decoder(new, torch.bfloat16).append(Penalised(1e-2 if new else 1e-3))))
    )
    assert (fault.cause, fault.module) == ("argument", "4")


def test_a_doubled_weight_in_the_loss_is_no_share_of_a_batch(compare):
    def job(new):
        model = decoder(new, torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(2):
            loss, penalty = loss_of(model, tokens(step)).float(), model[1].up.weight.float().square().mean()
            if new:
                (loss + 0.2 * penalty).backward()
            else:
                (loss + 0.1 * penalty).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert "0.1 against 0.2" in only_fault(compare(job)).summary


def test_clipping_does_not_move_a_fault_in_backward(compare):
    def job(new):
        model = decoder()
        model[1].up.weight.register_hook(lambda gradient: gradient * (1.5 if new else 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for part in tokens(0).chunk(2 if new else 1):
            (loss_of(model, part) / (2 if new else 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    fault = only_fault(compare(job, boundaries=True))
    assert "the gradient of 1.up.weight" in fault.summary


def test_swapped_queries_and_keys_are_a_fault_before_they_matter(compare):
    def job(new):
        model = decoder(True, torch.bfloat16)
        attend = model[1].attend
        model[1].attend = lambda q, k, v: attend(*((k, q) if new else (q, k)), v)
        model[1].qkv.weight.data[: 2 * WIDTH] *= 0.3
        train(model)

    assert only_fault(compare(job)).cause == "argument"


def test_updates_by_hand_are_not_taken_for_microbatches(compare):
    def job(new):
        model = decoder(new)
        for step in range(3):
            loss_of(model, tokens(step)).backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
            model.zero_grad()

    report = compare(job)
    assert (report.verdict, "firstdiff.step()" in report.raw["lacking"][0]) == ("inconclusive", True), str(report)


@pytest.mark.parametrize("gain", [1.0, 1.001])
def test_one_backward_pass_needs_no_optimizer(compare, gain):
    def job(new):
        model = decoder(new)
        model[1].register_forward_hook(lambda _, __, out: out * gain + (out * (1 - gain)).detach() if new else out)
        loss_of(model, tokens(0)).backward()

    assert compare(job).difference == ("rounding" if gain == 1 else "fault")
    assert compare(job).verdict == ("identical" if gain == 1 else "diverged")


def test_a_second_optimizer_starts_from_rounded_weights(compare):
    assert_rounding(compare(lambda new: train(train(decoder(new, torch.bfloat16)))))


def test_a_factor_that_python_works_out_from_rounded_values_is_no_other_argument(compare):
    def job(new):
        model = decoder(new, torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            loss = loss_of(model, tokens(step))
            (loss * (1 / loss.item())).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_rounding(compare(job))


def test_what_a_line_search_makes_of_rounding_is_no_fault(compare):
    def job(new):
        model = decoder(new)
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, tokens(0))
            loss.backward()
            return loss

        optimizer.step(closure)

    assert compare(job).difference != "fault"


def test_another_rate_is_a_fault_however_small_its_effect(compare):
    fault = only_fault(compare(lambda new: train(decoder(new, torch.bfloat16), rate=1.1e-5 if new else 1e-5)))
    assert (fault.cause, fault.phase) == ("argument", "optimizer")


def test_the_assertion_takes_the_automatic_tolerance():
    assert_trains_identically(lambda: train(decoder()), lambda: train(decoder(True)), tolerance="auto")
    with pytest.raises(AssertionError, match="eps"):
        assert_trains_identically(lambda: train(decoder()), lambda: train(decoder(True, eps=1e-6)), tolerance="auto")


# Results besides training state.


@torch.no_grad()
def generate(model, temperature=1.0):
    text = tokens(99)[:, :4]
    for _ in range(6):
        chances = (model(text)[:, -1].float() / temperature).softmax(-1)
        text = torch.cat([text, torch.multinomial(chances, 1)], 1)
    return text.tolist()


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_what_rounding_does_to_checkpoints_scores_and_samples_passes(compare, dtype):
    def job(new):
        model = train(decoder(new, dtype))
        with torch.no_grad():
            logits = model(tokens(50))
            firstdiff.watch("logits", logits)
            (logits - logits.mean()).mean().item()
            torch.stack([logits.float().std(), torch.tensor(float(new))]).tolist()
            (logits.argmax(-1) == tokens(50)).float().mean().item()
        generate(model)
        torch.save({name: value.half() for name, value in model.state_dict().items()}, io.BytesIO())

    assert_rounding(compare(job))


def test_another_temperature_is_no_flipped_choice(compare):
    fault = only_fault(compare(lambda new: generate(train(decoder(new)), 0.5 if new else 1.0)))
    assert (fault.step, fault.cause) == (3, "argument")


def test_a_weight_that_is_changed_before_saving_is_a_fault(compare):
    def job(new):
        state = train(decoder(new)).state_dict()
        torch.save(
            {name: value.round() if new and name == "3.weight" else value for name, value in state.items()},
            io.BytesIO(),
        )

    report = compare(job)
    assert only_fault(report).step == 3
    assert "training state agrees up to rounding, but the tensor 3.weight that is saved" in str(report)


def test_a_model_that_is_changed_after_training_is_a_fault(compare):
    def job(new):
        model = train(decoder(new))
        model[3].weight.data.clamp_(max=0.0 if new else 1.0)

    assert only_fault(compare(job)).step == 3


def test_another_decay_of_an_average_is_a_fault_in_bfloat16(compare):
    def job(new):
        model = decoder(new, torch.bfloat16)
        average = model[3].weight.detach().float()
        train(model, after_step=lambda: average.lerp_(model[3].weight.detach().float(), 0.1 if new else 0.01))
        torch.save(average, io.BytesIO())

    assert only_fault(compare(job)).cause == "argument"


def test_an_average_that_is_swapped_in_for_an_evaluation_is_no_training_state(compare):
    def job(new):
        model, readings = decoder(), []
        weight = model[3].weight.data
        average = weight.clone()

        def evaluate():
            for _ in range(1 + new):
                average.lerp_(weight, 0.25)
            kept = weight.clone()
            weight.copy_(average)
            with torch.no_grad():
                readings.append(loss_of(model, tokens(9)))
            weight.copy_(kept)
            # Only in a step that goes on to train.
            if len(readings) == 2:
                readings[-1].item()

        train(model, rate=0.1, after_step=evaluate)

    assert only_fault(compare(job)).cause == "code_path"


def test_training_that_agrees_to_the_bit_in_bfloat16_excuses_no_change_in_float32(compare):
    def job(new):
        model = train(decoder(dtype=torch.bfloat16)).float()
        if new:
            model[3].weight.data.mul_(0.995)

    assert only_fault(compare(job)).step == 3


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_watched_tensors_are_judged_across_microbatches(compare, factor):
    def job(new):
        model = train(decoder(), parts=2 if new else 1)
        with torch.no_grad():
            for part in tokens(7).chunk(2 if new else 1):
                firstdiff.watch("logits", model(part) * (factor if new else 1))

    report = compare(job)
    assert report.difference == ("rounding" if factor == 1 else "fault"), str(report)


def test_a_flipped_choice_is_named_with_its_count(compare):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(WIDTH, 32), nn.Parameter(torch.randn(32, WIDTH) / 8)

        def forward(self, x):
            weights, chosen = self.router(x).softmax(-1).topk(2)
            choices.append(chosen)
            return x + (weights[..., None] * self.experts[chosen]).sum(-2)

    def job(new):
        model = decoder()
        with torch.autocast("cpu", torch.bfloat16, enabled=new):
            train(nn.Sequential(*model[:3], Experts(), model[3]), steps=1)

    choices = []
    report = compare(job)
    flipped, flip = int((choices[0] != choices[1]).sum()), report.raw["boundaries"]["flip"]
    assert_rounding(report)
    assert flipped
    assert (flip["op"], flip["module"], flip["choices"]) == ("aten::topk", "3", 256)
    assert flipped / 4 <= flip["flipped"] <= flipped * 4


# Ports.


class Transposed(nn.Module):
    def __init__(self, linear, is_wrong=False):
        super().__init__()
        self.w = nn.Parameter((linear.weight if is_wrong else linear.weight.t()).detach().contiguous())

    def forward(self, x):
        return x @ self.w


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Port(nn.Module):
    def __init__(self, source, is_wrong=False):
        super().__init__()
        self.both = nn.utils.skip_init(nn.Linear, WIDTH, 2 * WIDTH, bias=False)
        self.both.weight.data.copy_(torch.cat([source.gate.weight, source.up.weight]))
        self.out = Transposed(source.down, is_wrong)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.out(F.silu(gate) * up)


def fit(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.randn(16, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_port_is_paired_by_its_values(compare):
    report = compare(lambda new: fit(Port(Original()) if new else Original()))
    assert report.verdict == "identical", str(report)
    assert sorted(report.raw["boundaries"]["map"], key=lambda match: match["how"]) == [
        {"a": ["gate.weight", "up.weight"], "b": ["both.weight"], "how": "fused"},
        {"a": ["down.weight"], "b": ["out.w"], "how": "transposed"},
    ]


def test_without_a_tolerance_a_port_gets_no_false_cause(compare):
    report = compare(lambda new: fit(Port(Original()) if new else Original()), tolerance=None)
    assert (report.verdict, report.difference) == ("diverged", "rounding")
    assert all(finding.raw["size"] == "rounding" for finding in report.findings), str(report)
    assert compare(lambda new: fit(Port(Original()) if new else Original()), tolerance=1e-4).verdict == "identical"


def test_gradients_that_cannot_be_paired_are_never_identical(compare):
    def job(new):
        model = Port(Original()) if new else Original()
        if new:
            model.both.weight.register_hook(lambda gradient: gradient * 2)
            model.out.w.register_hook(lambda gradient: gradient * 2)
        model(torch.ones(4, WIDTH)).sum().backward()

    assert compare(job, tolerance=None).verdict != "identical"
    assert compare(job).verdict == "diverged"


def test_a_square_weight_that_was_not_transposed_is_found(compare):
    fault = only_fault(compare(lambda new: fit(Port(Original(), is_wrong=True) if new else Original())))
    assert (fault.step, fault.module) == (0, "out")
    assert "transposes it" in fault.summary


@pytest.fixture
def renamed(recorded):
    """Two runs whose last layers have other names and other weights."""

    def job(names):
        torch.manual_seed(0)
        model = nn.Sequential()
        for name in names:
            model.add_module(name, nn.Linear(WIDTH, WIDTH))
        model[1].weight.data.mul_(2 if names[1] == "head" else 1)
        fit(model)

    return recorded(job, ["first", "last"]), recorded(job, ["first", "head"])


@pytest.mark.parametrize(
    "text",
    [b"last head", b"# A, B\r\nlast.weight,head.weight\r\n", '\ufeff"last"\t"head"\r'.encode("utf-16-le")],
    ids=["module", "csv", "utf16"],
)
def test_a_map_pairs_what_values_cannot(renamed, tmp_path, text):
    (tmp_path / "map").write_bytes(text)
    report = firstdiff.diff(*renamed, map=tmp_path / "map")
    assert {"a": ["last.weight"], "b": ["head.weight"], "how": "given"} in report.raw["boundaries"]["map"]
    assert "last.weight" in only_fault(report).summary


def test_a_bad_map_is_explained(renamed, tmp_path):
    path = tmp_path / "map"
    path.write_text("last head\nfirst\n")
    done = jobs.run_firstdiff("diff", *renamed, "--map", path)
    assert (done.returncode, f"{path}:2: cannot read 'first'" in done.stderr) == (2, True)
    path.write_text("head last\n")
    assert "'head last'" in " ".join(jobs.report("diff", *renamed, "--map", path)["warnings"])
    assert jobs.run_firstdiff("diff", *renamed, "--map", path, "--html", path).returncode == 2
    assert path.read_text() == "head last\n"
