"""`firstdiff.ReplicaGuard`, `firstdiff.keep_replicas_equal`, and the start of `firstdiff guard` in a process."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._report import Error
from .drift import Drift, ReplicaDriftError, ReplicaDriftWarning
from .settings import OnDrift, Settings, make_rule, make_rules

if TYPE_CHECKING:
    from .gradient_sync import GradientSync

__all__ = ["Drift", "ReplicaDriftError", "ReplicaDriftWarning", "ReplicaGuard", "keep_replicas_equal"]

_TIMEOUT_S = 120


class ReplicaGuard:
    """Checks that parameters and optimizer state are equal on the ranks that replicate them.

    It checks after every `every` steps, and before a checkpoint is saved. Make it on every rank, or on
    those of `group`. `model` and `optimizer` may be lists. `replicas` maps patterns of parameter names to "all",
    "none", a process group or lists of ranks, and overrides what the guard would work out. `tied` lists the names that
    pipeline stages have for one weight. It waits `timeout` seconds for a rank.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        every: int = 1,
        on_drift: OnDrift = "raise",
        *,
        replicas: Mapping[str, Any] | None = None,
        tied: Iterable[Sequence[str]] = (),
        group: Any = None,
        timeout: float = _TIMEOUT_S,
    ) -> None:
        import torch.distributed as dist

        from .guard import ExplicitGuard
        from .param_table import as_group, as_models, as_optimizers

        rules = make_rules(replicas)
        ranks = None if group is None else sorted(dist.get_process_group_ranks(as_group(group)))
        settings = Settings(every, on_drift, rules, list(tied), timeout, ranks)
        self._guard = ExplicitGuard(as_models(model), as_optimizers(optimizer), settings)

    def check(self) -> list[Drift]:
        """Checks now, and acts as `on_drift` says. Every rank must call it."""
        from .listeners import is_distributed

        return self._guard.check_now() if is_distributed() else []

    def close(self) -> None:
        """Stops checking. The guard needs no reference to keep it going."""
        self._guard.close()


def keep_replicas_equal(
    model: Any,
    optimizer: Any,
    *,
    replicated: Iterable[str] = (),
    partial: Iterable[str] = (),
    skip: Iterable[str] = (),
    group: Any = None,
    bucket_bytes: int = 25 << 20,
) -> GradientSync:
    """Reduces, during each backward pass, the gradients of replicated parameters that nothing else reduces.

    Call it on every rank, after the model has been parallelised. Gradients that every rank computes whole are averaged,
    and partial ones are summed. Where it cannot tell which they are, the first backward pass raises `firstdiff.Error`:
    name those parameters, by patterns, in `replicated`, `partial` or `skip`. For a model with no DTensors, `group` is
    the process group that holds the replicas.
    """
    from .gradient_sync import GradientSync
    from .param_table import as_group, as_models, as_optimizers
    from .sync_plan import SyncOptions

    if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
        raise Error(f"bucket_bytes={bucket_bytes!r} is no size; give a whole number from 1")
    patterns = ([given] if isinstance(given, str) else list(given) for given in (replicated, partial, skip))
    options = SyncOptions(next(patterns), next(patterns), next(patterns), None if group is None else as_group(group))
    return GradientSync(as_models(model), as_optimizers(optimizer), options, bucket_bytes)


@functools.cache
def start_from_environment() -> None:
    """Called when a process under `firstdiff guard` has imported torch."""
    from .automatic import AutomaticGuard

    given = (line.partition(" ") for line in os.environ.get("FIRSTDIFF_RULES", "").split("\n") if line)
    rules, ties = [], []
    for option, _, text in given:
        if option == "tied":
            ties.append(text.split(","))
        elif option == "sharded":
            rules.append(make_rule(text, "none"))
        else:
            pattern, _, groups = text.partition("@")
            rules.append(make_rule(pattern, groups or "all"))
    on_drift: Any = os.environ.get("FIRSTDIFF_ON_DRIFT", "raise")
    settings = Settings(
        int(os.environ.get("FIRSTDIFF_EVERY", "1")),
        on_drift,
        rules,
        ties,
        float(os.environ.get("FIRSTDIFF_TIMEOUT", _TIMEOUT_S)),
    )
    AutomaticGuard(settings, os.environ["FIRSTDIFF_GUARD"])
