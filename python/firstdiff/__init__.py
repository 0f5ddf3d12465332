"""Says at which op, on which rank, by how much and why two PyTorch training runs differ.

Importing this package does not import torch.
"""

from ._fingerprint import Fingerprint, fingerprint
from ._recording import record, step
from ._report import Error, Finding, Report, diff

__all__ = ["Error", "Finding", "Fingerprint", "Report", "diff", "fingerprint", "record", "step"]
