"""Replays a trace's accesses, to find what the recorder missed: a write that no op declares, or a read of nothing."""

import math

import numpy as np
import torch

import firstdiff
from support.trace_reader import WIDTHS


def content_of(tensor):
    """What a trace holds for this tensor."""
    found = firstdiff.fingerprint(tensor)
    return found.digest if found.exact_bytes is None else found.exact_bytes


def state_of(*holders):
    """The bits of modules and optimizers, as nested dictionaries that compare with ==."""

    def bits(value):
        if isinstance(value, dict):
            return {key: bits(part) for key, part in value.items()}
        if isinstance(value, list):
            return [bits(part) for part in value]
        return firstdiff.fingerprint(value) if isinstance(value, torch.Tensor) else value

    return [bits(holder.state_dict()) for holder in holders]


def _byte_indices(access):
    width = WIDTHS[access.dtype]
    indices = np.array(access.offset)
    for size, stride in zip(access.shape, access.strides, strict=True):
        indices = indices[..., None] + np.arange(size) * stride * width
    return (indices[..., None] + np.arange(width)).ravel()


def _view_of(access):
    return access.offset, access.dtype, access.shape, access.strides, access.global_shape, access.signs


class _Storage:
    def __init__(self):
        self.written = np.zeros(0, bool)
        # Each view that was seen since its bytes were last written, with its content.
        self.seen = {}

    def mask(self, indices):
        self.written = np.pad(self.written, (0, max(0, indices.max() + 1 - len(self.written))))
        mask = np.zeros_like(self.written)
        mask[indices] = True
        return mask

    def write(self, access, op):
        indices = _byte_indices(access)
        mask = self.mask(indices)
        self.written[indices] = op.kind != "allocate"
        self.seen = {view: known for view, known in self.seen.items() if not mask[known[0]].any()}
        if op.kind != "allocate":
            self.seen[_view_of(access)] = indices, access.content, op

    def read(self, access, op):
        indices = _byte_indices(access)
        self.mask(indices)
        _, content, last = self.seen.setdefault(_view_of(access), (indices, access.content, op))
        if not self.written[indices].all():
            return "reads unwritten memory"
        return f"reads other values than {last.name} left" if content != access.content else None


def audit(process):
    """The faults, as sentences. The job must have been recorded from its start."""
    storages, faults = {}, set()
    for op in process.ops:
        if op.kind == "first seen" and op.writes[0].storage not in storages:
            faults.add(f"{process.ops[op.serial].name} reads memory that no op made")
        for access in op.reads + op.writes:
            if access.evidence == "unreadable":
                faults.add(f"{op.name} has an unreadable {access.slot}")
            elif math.prod(access.shape):
                storage = storages.setdefault(access.storage, _Storage())
                if fault := (storage.read if access.use == "reads" else storage.write)(access, op):
                    faults.add(f"{op.name} {fault} in {access.slot}")
    return sorted(faults)


def unlinked(process):
    """Backward ops that have no forward op. AccumulateGrad has none by nature."""
    ops = [op for op in process.find(phase="backward") if op.node and "AccumulateGrad" not in op.node]
    assert ops
    return sorted({op.node for op in ops if not (op.link and op.forward_stack)})
