"""Says at which op, on which rank, by how much and why two PyTorch training runs differ.

Importing this package does not import torch.
"""

from ._fingerprint import Fingerprint, fingerprint
from ._guard.api import Drift, ReplicaDriftError, ReplicaDriftWarning, ReplicaGuard, keep_replicas_equal
from ._record.api import record, step, watch
from ._report import Error, Finding, Hypothesis, Report, diff, explain, races, replicas, rollouts, spikes

__all__ = [
    "Drift",
    "Error",
    "Finding",
    "Fingerprint",
    "Hypothesis",
    "ReplicaDriftError",
    "ReplicaDriftWarning",
    "ReplicaGuard",
    "Report",
    "diff",
    "explain",
    "fingerprint",
    "keep_replicas_equal",
    "races",
    "record",
    "replicas",
    "rollouts",
    "spikes",
    "step",
    "watch",
]
