"""docs/internals/fingerprint.md in numpy. It shares no code and no table with the library."""

import numpy as np


def random(n):
    z = (np.asarray(n, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def bits(value, low, count):
    return ((value >> np.asarray(low, np.uint64)) & np.uint64(2**count - 1)).astype(np.int64)


def logical_indices(shape, global_shape, global_offset):
    """The index of each element of a shard, in row-major order."""
    indices = np.zeros(1, np.int64)
    for size, whole, offset in zip(shape, global_shape, global_offset, strict=True):
        indices = (indices[:, None] * whole + offset + np.arange(size)).ravel()
    return indices


def digest(data: bytes, number_size: int, indices) -> int:
    words = np.frombuffer(data, f"<u{min(number_size, 4)}").astype(np.uint64)
    words_each = 2 if number_size == 8 else 1
    block, place = np.divmod(indices, 1024)
    multipliers = random(2048 + block) | np.uint64(1)
    total = 0
    for word in range(words_each):
        keys = bits(random(words_each * place + word), 0, 32).astype(np.uint64) | np.uint64(1)
        total += int((words[word::words_each] * keys * multipliers).sum(dtype=np.uint64))
    return total % 2**64


def sketch(values, indices):
    if not np.all(np.abs(values) <= 2.0**112):
        return np.full(16, np.nan)
    block, place = np.divmod(indices, 1024)
    block_random = random(2048 + block)
    lanes = (place % 16) ^ bits(random(place // 16), 32, 4) ^ bits(block_random, 32, 4)
    negated = bits(random(place), 63, 1) ^ bits(block_random, 48 + lanes, 1)
    return np.bincount(lanes, np.where(negated, -values, values), minlength=16)


def norm_and_max(values):
    finite = np.abs(values[np.isfinite(values)])
    with np.errstate(over="ignore"):
        return np.float32(np.sqrt(np.sum(finite**2))), np.float32(finite.max(initial=0))
