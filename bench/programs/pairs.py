"""Makes two programs from a seed.

Both have one design: a model, an arrangement of optimizers, and so on. Each gets some refactors, of which the other may
have some too, and one may get a fault. Every refactor and fault is a flag in the templates beside this file, and fits a
design if it changes the text. To add one, use a new flag there and list it here.
"""

import difflib
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

# The choices of a design. A value that is listed twice is twice as likely.
CHOICES: dict[str, list[Any]] = {
    "block": ["mlp", "convolution", "attention", "recurrent", "experts"],
    "stem": ["linear", "linear", "linear", "embedding", "tied", "sparse"],
    "depth": [1, 1, 2],
    "norm": [None, "layer", "batch"],
    "activation": ["ReLU", "GELU", "Tanh"],
    "dropout": [False, True, True],
    "autocast": [False] * 5 + [True],
    "teacher": [False] * 5 + [True],
    "temperature": [False] * 3 + [True],
    "data": ["sliced", "numpy", "loader", "drawn"],
    "arrangement": [
        *["one", "one", "several", "alternating", "inside backward", "closure", "scaler"],
        *["by hand", "by hand, unmarked"],
    ],
    "algorithm": ["SGD", "Adam", "AdamW", "RMSprop"],
    "overflow": [False, True],
    "schedule": [False, True],
    "clipping": [False, True],
    "accumulation": [1, 1, 2, 3],
    "steps": [3, 4],
    "resume_step": [1, 2],
    "fault_step": [0, 1, 2],
    "checkpoint_format": ["torch", "distributed"],
    "averaging": [None, None, "AveragedModel", "copy", "tensors"],
    "evaluation": [None, "live", "averaged"],
    "logging": [None, "loss", "beside a clock", "watch"],
    "read_out": ["{}.item()", "float({})", "{}.tolist()", "float({}.numpy())"],
    "pruning": [False] * 3 + [True],
    "prediction": [None, None, ".tolist()", ".numpy()", ".data"],
    "export": [None, None, "torch", "safetensors", "half", "int8"],
}

# These keep every bit of every result. The first two are in the list twice, as their faults need them.
REFACTORS = """
    restart resumed restart resumed longer checkpoints snapshot more_evaluation sampling scratch_memory
    gradient_logging activation_logging gradient_probe recomputation foreach prefetch empty_step zero_grad_last
    swapped_optimizers reversed_parameters swapped_operands extra_copy activation_module loss_function wrapper
    renamed_modules renamed_variables moved_lines kept_alive
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Fault:
    """A finding is right if it has one of `causes`, and points at a line that the fault changes or `shows_at` fits."""

    causes: str
    shows_at: str = "$^"


_UPDATE = r"\.step\(|velocity"
_DRAW = r"dropout|torch\.rand|Linear\(|Embedding\(|multinomial|get_rng_state"
_BATCH = r"yield|from_numpy|model\((x|inputs)\)|cross_entropy|one_hot"
_AVERAGE = r"averaged|lerp_|copy_\(mean"
_MODE = r"self\.norm\(|dropout"

FAULTS = {
    # The model
    "other_epsilon": Fault("argument", r"self\.norm\("),
    "other_norm_momentum": Fault("argument", r"self\.norm\("),
    "other_dropout_rate": Fault("argument"),
    "other_scale": Fault("argument"),
    "other_initial_scale": Fault("argument"),
    "other_temperature": Fault("argument"),
    "other_softmax_dimension": Fault("argument"),
    "no_causal_mask": Fault("argument"),
    "no_autocast": Fault("argument", r"model\(x\)"),
    "swapped_query_and_key": Fault("argument code_path", "scaled_dot_product"),
    "other_activation": Fault("code_path", r"self\.activation\("),
    "no_residual": Fault("code_path"),
    "sum_for_mean": Fault("code_path"),
    "recomputed_batch_norm": Fault("code_path", r"self\.norm\("),
    "frozen_stem": Fault("code_path", rf"self\.stem\(|backward\(|clip_grad|{_UPDATE}"),
    # The loss and the update
    "label_smoothing": Fault("argument code_path"),
    "other_loss_weight": Fault("argument"),
    "undivided_loss": Fault("code_path"),
    "one_heavy_step": Fault("code_path"),
    "detached_term": Fault("code_path", r"backward\("),
    "no_zero_grad": Fault("code_path", r"backward\(|model\(x\)"),
    "other_rate": Fault("argument", _UPDATE),
    "other_second_rate": Fault("argument", _UPDATE),
    "other_momentum": Fault("argument", _UPDATE),
    "weight_decay": Fault("argument code_path", _UPDATE),
    "other_schedule": Fault("argument", _UPDATE),
    "schedule_not_stepped": Fault("argument", _UPDATE),
    "second_optimizer_idle": Fault("code_path"),
    "other_clipping": Fault("argument"),
    "no_clipping": Fault("code_path"),
    "no_unscale": Fault("code_path", r"clip_grad|scaler\.step"),
    "other_loss_scale": Fault("argument", r"scaler\.scale"),
    "extra_overflow": Fault("argument code_path"),
    "weights_clamped": Fault("code_path"),
    "write_through_numpy": Fault("unseen_write", r"self\.stem\(|model\((x|inputs)\)"),
    # Data and draws
    "other_seed": Fault("random", rf"{_DRAW}|Net\(\)"),
    "extra_draw": Fault("random", _DRAW),
    "reseed": Fault("random", _DRAW),
    "other_shuffle": Fault("random", "loader"),
    "other_batch": Fault("input", _BATCH),
    "wrong_label": Fault("input", _BATCH),
    "shifted_slice": Fault("argument", _BATCH),
    # Resuming. If the other run never stopped, it has no load to point at, only the state that is made afresh.
    "optimizer_not_restored": Fault("input argument code_path", rf"{_UPDATE}|torch\.optim|velocities"),
    "scaler_not_restored": Fault("input argument code_path", r"scaler\."),
    "average_not_restored": Fault("input code_path", rf"{_AVERAGE}|Net\(\)"),
    "generator_not_restored": Fault("random", _DRAW),
    "data_not_restored": Fault("input argument", _BATCH),
    # Averaging, evaluation and export
    "other_decay": Fault("argument", _AVERAGE),
    "average_before_update": Fault("code_path", _AVERAGE),
    "average_left_in_model": Fault("code_path", _AVERAGE),
    "live_model_evaluated": Fault("code_path"),
    "evaluation_draws": Fault("random", _DRAW),
    "dropout_in_evaluation": Fault("random code_path", _DRAW),
    "evaluation_in_training_mode": Fault("random argument code_path", rf"{_MODE}|{_DRAW}"),
    "left_in_evaluation_mode": Fault("random argument code_path", rf"{_MODE}|{_DRAW}"),
    "other_held_out_data": Fault("random input", rf"{_DRAW}|from_numpy|held_out"),
    "other_evaluation_scale": Fault("argument"),
    "other_watched_norm": Fault("argument"),
    "other_prediction_dimension": Fault("argument"),
    "other_pruning": Fault("argument"),
    "late_write": Fault("code_path"),
    "live_model_exported": Fault("code_path", rf"weights|{_AVERAGE}"),
    "other_export_dtype": Fault("argument"),
    "other_export_rounding": Fault("code_path"),
    "export_transposed": Fault("code_path", "weights"),
}

_TEMPLATE = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    line_statement_prefix="%",
    line_comment_prefix="##",
    trim_blocks=True,
    keep_trailing_newline=True,
).get_template("train.py.jinja")


@dataclass(frozen=True)
class Program:
    flags: frozenset[str]
    text: str
    sound_text: str  # without the fault; a resumed run loads what this one saved


@dataclass(frozen=True)
class Pair:
    design: dict[str, Any]
    programs: list[Program]
    fault: str | None

    @property
    def refactors(self) -> list[str]:
        """Those that only one program has."""
        return sorted((self.programs[0].flags ^ self.programs[1].flags) - {self.fault})

    def faulty_lines(self) -> set[str]:
        """The lines that the fault adds or removes, as either program spells them."""
        lines = set()
        for program in self.programs if self.fault else ():
            sound = set(program.flags) - {self.fault}
            before, after = (_render(self.design, flags).splitlines() for flags in (sound, sound | {str(self.fault)}))
            lines |= {line[1:].strip() for line in difflib.unified_diff(before, after, n=0) if line[0] in "+-"}
        return lines


def _choose_design(chance: random.Random) -> dict[str, Any]:
    """Any mix of the choices, less what PyTorch refuses."""
    design = {name: chance.choice(values) for name, values in CHOICES.items()}
    design["seed"] = chance.randrange(1000)
    arrangement = design["arrangement"]
    if arrangement == "closure" and chance.random() < 0.5:
        design.update(algorithm="LBFGS", stem="linear")
    if arrangement == "inside backward":
        design.update(accumulation=1, clipping=False)
    if arrangement in ("inside backward", "by hand", "by hand, unmarked"):
        design["schedule"] = False
    if design["stem"] == "sparse":
        design.update(algorithm="SGD", clipping=False)
    if arrangement != "one" or design["temperature"] or design["stem"] == "sparse":
        design["checkpoint_format"] = "torch"
    return design


def _render(design: dict[str, Any], flags: set[str]) -> str:
    text = _TEMPLATE.render({**design, **{name: name in flags for name in (*REFACTORS, *FAULTS)}})
    # Jinja swallows some blank lines and leaves others, so they are laid out afresh.
    text = "".join(f"{line}\n" for line in text.splitlines() if line.strip())
    return re.sub(r"^(@.*\n)? *(def|class) ", r"\n\g<0>", text, flags=re.MULTILINE)


def _choose_refactors(chance: random.Random, design: dict[str, Any], count: int) -> list[set[str]]:
    shared = set(chance.sample(REFACTORS, chance.randrange(3)))
    sides = [set(shared), set(shared)]
    for name in chance.choices(REFACTORS, k=count):
        side = chance.choice(sides)
        if _render(design, side | {name}) != _render(design, side):
            side.add(name)
    # An optimizer's state is saved by position, so in another order it is another result.
    if all(side & {"checkpoints", "restart", "resumed"} for side in sides):
        return [side - {"reversed_parameters"} for side in sides]
    return sides


def generate(seed: int) -> Pair:
    """Of three seeds in a row, one has refactors, one a fault, and one both."""
    chance = random.Random(seed)
    has_refactors, has_fault = seed % 3 != 1, seed % 3 != 0
    fault = chance.choice(list(FAULTS)) if has_fault else None
    while True:
        design = _choose_design(chance)
        sides = _choose_refactors(chance, design, chance.randint(1, 4) if has_refactors else 0)
        # If one run is resumed it gets the fault, which would otherwise come before anything that both runs have.
        faulty = chance.choice([side for side in sides if "resumed" in side] or sides)
        sound_texts = [_render(design, side) for side in sides]
        faulty.update([fault] if fault else [])
        texts = [_render(design, side) for side in sides]
        if (texts != sound_texts) == has_fault and (sound_texts[0] != sound_texts[1]) == has_refactors:
            programs = zip(map(frozenset, sides), texts, sound_texts, strict=True)
            return Pair(design, [Program(*program) for program in programs], fault)
