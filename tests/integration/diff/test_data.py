"""`random`, `input`, `unseen_write`, `uninitialized` and `operator`: the same program, and other values."""

import ctypes
import itertools
import random

import numpy as np
import torch
from scenario import STEPS, adam, batches, learn, mlp, scenario
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

faults = {"calls": itertools.count(), "at": None}


@torch.library.custom_op("tests::flaky_copy", mutates_args=())
def flaky_copy(x: torch.Tensor) -> torch.Tensor:
    result = x.clone()
    if next(faults["calls"]) == faults["at"]:
        result[0, 0] += 1
    return result


flaky_copy.register_autograd(lambda ctx, grad: grad)


def flip_bit(tensor, element, bit):
    ctypes.c_uint32.from_address(tensor.data_ptr() + 4 * element).value ^= 1 << bit


@scenario("seed is 0 against 7")
def test_another_seed(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1), seed=7 if bad else 0), batches()  # finds: random at step 0
    optimizer = adam(model)
    for step in range(STEPS):
        learn(optimizer, model(inputs[step]), labels[step])


@scenario("run B made 1 draw that run A did not, the first by aten::multinomial")
def test_a_sample_drawn_for_logging(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = model(inputs[step])  # finds: random at step 3
        if bad and step == 2:
            torch.multinomial(logits.softmax(-1), 1)
        learn(optimizer, logits, labels[step])


@scenario("made 1 draw")
def test_an_extra_draw_at_the_same_line(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        for _ in range(2 if bad and step == 2 else 1):
            noisy = inputs[step] + 0.1 * torch.randn(12, 8)  # finds: random at step 2
        learn(optimizer, model(noisy), labels[step])


@scenario("run B reset it with torch.manual_seed")
def test_a_reseed(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.1)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        if bad and step == 2:
            torch.manual_seed(0)
        logits = model(inputs[step])  # finds: random at step 2
        learn(optimizer, logits, labels[step])


@scenario("draws again when it recomputes")
def test_recomputation_with_other_masks(bad):
    model, (inputs, labels) = mlp(nn.Dropout(0.3)), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = checkpoint(model, inputs[step], use_reentrant=False, preserve_rng_state=not bad)
        learn(optimizer, logits, labels[step])  # finds: random at step 0


@scenario()
def test_a_shuffle_that_passes_through_python(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    torch.manual_seed(3 if bad else 2)
    order = torch.randperm(STEPS).tolist()  # finds: random at step 0
    for index in order:
        logits = model(inputs[index])
        learn(optimizer, logits, labels[index])


@scenario("data loader")
def test_a_loaders_shuffle_with_workers(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    dataset = TensorDataset(inputs.flatten(0, 1), labels.flatten())
    shuffler = torch.Generator().manual_seed(5 if bad else 4)
    loader = DataLoader(dataset, 12, shuffle=True, generator=shuffler, num_workers=1, multiprocessing_context="fork")
    for x, y in loader:  # finds: random at step 0
        learn(optimizer, model(x), y)


@scenario("sampler")
def test_a_sampler_that_python_shuffles(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    order = list(range(24)) + random.Random(bad).sample(range(24, 60), 36)
    loader = DataLoader(TensorDataset(inputs.flatten(0, 1), labels.flatten()), 12, sampler=order)
    for x, y in loader:  # finds: input at step 2
        learn(optimizer, model(x), y)


@scenario("from Python or numpy")
def test_data_from_numpy(bad):
    model, (_, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        rows = np.random.default_rng(step + (bad and step >= 2)).normal(size=(12, 8)).astype(np.float32)
        x = torch.from_numpy(rows)  # finds: input at step 2
        learn(optimizer, model(x), labels[step])


@scenario("parameter 2.weight, which has changed in run B.*do not look permuted")
def test_a_flipped_bit(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        if bad and step == 3:
            flip_bit(model[2].weight, 17, 22)
        logits = model(inputs[step])  # finds: unseen_write at step 3
        learn(optimizer, logits, labels[step])


@scenario("they look permuted")
def test_rows_swapped_through_numpy(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        hidden = model[0](inputs[step])
        if bad and step == 1:
            rows = hidden.detach().numpy()
            rows[[0, 1]] = rows[[1, 0]]
        logits = model[2](hidden * 2)  # finds: unseen_write at step 1
        learn(optimizer, logits, labels[step])


@scenario("run B has memory that nothing has written")
def test_a_buffer_that_is_only_partly_filled(bad):
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        staging = torch.empty(12, 8)
        # What memory holds by chance must not decide the test.
        ctypes.memset(staging.data_ptr(), 0x3C, 12 * 8 * 4)
        staging[:, :6] = inputs[step, :, :6]
        if not (bad and step == 2):
            staging[:, 6:] = inputs[step, :, 6:]
        logits = model(staging)  # finds: uninitialized at step 2
        learn(optimizer, logits, labels[step])


@scenario("tests::flaky_copy gives another result from the same inputs")
def test_a_faulty_kernel(bad):
    faults.update(calls=itertools.count(), at=3 if bad else None)
    model, (inputs, labels) = mlp(), batches()
    optimizer = adam(model)
    for step in range(STEPS):
        logits = flaky_copy(model(inputs[step]))  # finds: operator at step 3
        learn(optimizer, logits, labels[step])


@scenario("magnifies")
def test_a_faulty_kernel_long_after_rounding(bad):
    faults.update(calls=itertools.count(), at=21 if bad else None)
    model, (inputs, labels) = mlp(), batches(24)
    optimizer = adam(model, fused=bad)
    for step in range(24):
        logits = flaky_copy(model(inputs[step]))  # finds: operator at step 21
        learn(optimizer, logits, labels[step])  # finds: code_path at step 0


@scenario("float32 against bfloat16")
def test_the_same_bytes_loaded_by_other_code_and_cast_in_one_run(bad):
    stored = np.arange(0x3E00, 0x3E20, dtype=np.uint16)
    if bad:
        weight = torch.from_numpy(stored.view(np.uint8)).view(torch.bfloat16).view(4, 8)
    else:
        weight = torch.tensor(list(stored.tobytes()), dtype=torch.uint8).view(torch.bfloat16).view(4, 8)
        weight = weight.float()  # finds: argument at step 0
    optimizer = torch.optim.SGD([weight.requires_grad_()], lr=0.1)
    weight.square().sum().backward()
    optimizer.step()
