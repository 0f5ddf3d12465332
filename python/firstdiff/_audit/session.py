"""An audit of one process: which calls are checked, and when.

In the steps of `--steps`, each distinct op is checked once a step, in every way. With `--sample`, a share of the ops of
all other steps is only repeated. Whatever goes wrong in a check leaves that call unchecked, and the job running.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _adapters, _events
from .._adapters.layout import FrameworkStep
from .._library import report_problem, warn
from .._record.sessions import comes_from_signal_handler
from .._reproduce import flatten
from . import backward, log, places, precision, tensors
from .bridge import WARNING, Hook, Record, SavedCall, Trait, Unchecked, suspicion_of, traits_of
from .ops import Call
from .places import Place

# Decoding gives one line a new shape for each token.
_MOST_SHAPES_OF_A_SITE = 8
_MOST_RECORDS_OF_AN_OP = 32
# Where no step ends, the first steps must end all the same.
_MOST_OPS_OF_A_STEP = 2_000_000
_SECONDS_BETWEEN_TALLIES = 5
_MOST_SAMPLE_GAIN, _HIGHEST_RAISED_RATE = 50, 0.5


@dataclass(frozen=True)
class Options:
    folder: str
    first_step: int
    end_step: int | None
    rate: float


class _Thread(threading.local):
    pending: tuple[Call, int, Place | None] | None = None  # with its key, and its place if it is checked in every way
    updates: precision.Updates | None = None  # of the optimizer whose step is under way
    optimizer: int = 0


def _must_not_run_ops() -> bool:
    """A tracer, a capture or a mode of the job's would take our ops for its own."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
    is_transformed = torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0
    return is_capturing or is_transformed or torch._C._get_tracing_state() is not None


class Session(_events.Subscriber):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._hook = Hook(self._before_op, self._after_op, self._on_mismatch)
        self._start()

    def after_fork(self) -> None:
        """A child is audited from its own beginning, unless it is a helper of a process that trains already."""
        if self._has_begun or self._is_stopped:
            self._counts.clear()
            self._stop()
        else:
            self._start()

    def start_thread(self) -> None:
        self._hook.start_thread()

    def _start(self) -> None:
        self._log, self._thread = log.Log(self._options.folder), _Thread()
        self._steps = self._ops_in_step = 0
        self._has_gradients = self._has_begun = self._is_stopped = False
        self._shapes: dict[int, set[int]] = {}  # of each site, in this step
        self._forwards: dict[int, Place] = {}  # by the number of the backward node
        self._checked: set[int] = set()
        self._unchecked: dict[str, set[str]] = collections.defaultdict(set)
        self._counts: collections.Counter[str] = collections.Counter()
        self._records: collections.Counter[tuple[int, str]] = collections.Counter()
        self._updates: Any = WeakIdKeyDictionary()
        self._tally_due = 0.0
        self._enter_step()

    def _enter_step(self) -> None:
        self._step, self._ops_in_step, end = self._steps, 0, self._options.end_step
        self._shapes.clear()
        self._forwards.clear()
        self.is_thorough = self._options.first_step <= self._step and (end is None or self._step < end)
        self._listen()

    def _listen(self) -> None:
        self.is_thorough &= not self._is_stopped
        if not self._is_stopped:
            self._hook.listen(1 if self.is_thorough else self._sample_rate(), not self.is_thorough)

    def _sample_rate(self) -> float:
        """Hearing an op costs even if it is not sampled, so a low rate is a higher one in one step of each `gain`.

        That is the first that it can be, for a short job's sake, and then any, so as not to keep time with the job.
        """
        rate = self._options.rate
        gain = min(_MOST_SAMPLE_GAIN, int(_HIGHEST_RAISED_RATE / rate) or 1) if rate and self._step else 1
        block, place = divmod(self._step - (self._options.end_step or 0), gain)
        return rate * gain if place == (block and hash((block,)) % gain) else 0

    def _stop(self) -> None:
        """It leaves the callback in place: removing it takes a lock, which a fork may have left taken."""
        self._is_stopped, self.is_thorough = True, False
        self._hook.mute(1)

    def finish(self) -> None:
        with self._safely(""):
            self._write_tally()
        if not self._is_stopped:
            self._hook.listen(0, False)
        self._stop()

    @contextlib.contextmanager
    def _safely(self, op: str) -> Iterator[None]:
        try:
            with self._hook.muted(), torch._C.DisableTorchFunction():
                yield
        except Unchecked as reason:
            self._unchecked[reason.args[0]].add(op)
        except Exception as error:
            if comes_from_signal_handler(error):
                raise
            if isinstance(error, OSError) and not self._is_stopped:
                report_problem(self._options.folder, f"the audit stopped, and the job went on: {error}")
                self._stop()
            self._unchecked["failed"].add(f"{op} ({type(error).__name__}: {' '.join(str(error).split()):.100})")

    # Ops.

    def _before_op(self, name: str, overload: str, uses: str, signature: int, node: int) -> bool:
        thread = self._thread
        thread.pending = None
        if self._is_stopped:
            return False
        with self._safely(name):
            # The updates of several optimizers are one step, so the next begins with the first op outside them.
            if self._step != self._steps and not thread.optimizer:
                self._enter_step()
                if not self.is_thorough:
                    return False
            if Trait.IS_GENERATED in traits_of(name) or _must_not_run_ops():
                return False
            if not self._counts["heard"] and torch.utils.data.get_worker_info() is not None:
                self._stop()
                return False
            self._counts["heard"] += 1
            if self.is_thorough:
                self._begin_thorough(name, overload, uses, signature, node)
            else:
                self._begin(Call(name, overload, uses, self._hook.values()), 0, None)
        return thread.pending is not None

    def _begin_thorough(self, name: str, overload: str, uses: str, signature: int, node: int) -> None:
        self._ops_in_step += 1
        if self._ops_in_step > _MOST_OPS_OF_A_STEP:
            self.is_thorough = False
            self._listen()
            raise Unchecked("endless")
        place, updates = places.here(), self._thread.updates
        if node >= 0:
            self._forwards[node], self._has_begun = place, True
        self._counts["scales_loss"] |= Trait.UNSCALES in traits_of(name)
        if updates and updates.is_active:
            call = Call(name, overload, uses, self._hook.values())
            live = call.live
            if updates.watch(call):
                updates.place = self._describe(name, place, live, live[0])
        running, forward = self._running_node()
        site = hash((name, overload, place.site, running, forward and forward.site))
        if self._is_due(site, signature):
            self._begin(Call(name, overload, uses, self._hook.values()), hash((site, signature)), place)

    def _is_due(self, site: int, signature: int) -> bool:
        shapes = self._shapes.setdefault(site, set())
        if signature in shapes:
            return False
        if len(shapes) >= _MOST_SHAPES_OF_A_SITE and not self._thread.optimizer:
            self._counts["further_shapes"] += 1
            return False
        shapes.add(signature)
        return True

    def _begin(self, call: Call, key: int, place: Place | None) -> None:
        call.keep_arguments()
        self._thread.pending = call, key, place

    def _after_op(self) -> bool:
        pending, self._thread.pending = self._thread.pending, None
        if pending is None:
            return False
        call, key, place = pending
        with self._safely(call.name):
            self._check(call, call.results(call.live, self._hook.values()), key, place)
            return call.needs_no_care
        return False

    def _on_mismatch(self, name: str, overload: str, uses: str) -> None:
        with self._safely(name):
            *values, again, returned = self._hook.values()
            starts = range(0, len(values), len(uses))
            call, kept, repeat = (Call(name, overload, uses, values[start : start + len(uses)]) for start in starts)
            call.arguments, call.earlier_repeats = kept.live, [call.results(repeat.live, again)]
            self._check(call, call.results(call.live, returned), 0, None)

    def _check(self, call: Call, results: list[torch.Tensor], key: int, place: Place | None) -> None:
        records = [call.check(results, is_thorough=place is not None)]
        if place is None:
            self._counts["sampled"] += 1
        else:
            self._checked.add(key)
            records.append(precision.measure_cast(call, results[0]))
        for record in filter(None, records):
            if record.get("lacks_wide"):
                self._unchecked["no_wide_twin"].add(call.name)
            if fault := self._fault_to_log(record):
                described = self._describe(call.name, place or places.here(), call.arguments, results)
                self._write(record, fault, described, lambda: call.saved(results, check="twins"))
                # A kernel that always varies is told of once.
                if place is None and (max(record["runs"]) == 1 or self._records[fault, call.name] == 1):
                    warn(f"{call.name} gave another result when it was repeated, in step {self._step}")
                self._write_tally()
        if time.monotonic() > self._tally_due:
            self._write_tally()

    def _fault_to_log(self, record: Record) -> int:
        """Its suspicion, or 0 if the log has enough of the kind."""
        fault = suspicion_of(record)
        self._records[fault, record["op"]] += 1
        return fault if self._records[fault, record["op"]] <= _MOST_RECORDS_OF_AN_OP else 0

    def _write(self, record: Record, fault: int, place: Record, call: Callable[[], SavedCall | None]) -> None:
        folder = None
        # The disk may be full, or an argument such as a process group may have no form in JSON.
        with contextlib.suppress(OSError, TypeError):
            folder = self._log.save_call(fault, place["op"], call) if fault > WARNING else None
        self._log.write({**record, "place": place, "call": folder})

    def _running_node(self) -> tuple[str, Place | None]:
        node = torch._C._current_autograd_node()
        return ("", None) if node is None else (node.name(), self._forwards.get(node._sequence_nr()))

    def _describe(self, op: str, place: Place, inputs: Any, outputs: Any, forward: Place | None = None) -> Record:
        node, found = self._running_node()
        forward = forward or found
        if node:
            phase = "backward"
        elif place.modules or (torch.is_grad_enabled() and self._has_begun and not self._has_gradients):
            phase = "forward"
        else:
            phase = "optimizer" if self._thread.optimizer else "other" if self._has_begun else "setup"
        return {
            "op": op,
            "step": self._step,
            "phase": phase,
            "node": node,
            "device": next((str(tensor.device) for tensor in flatten([outputs, inputs])), ""),
            "inputs": tensors.describe(inputs),
            "outputs": tensors.describe(outputs),
            "stack": places.describe_stack(place),
            "forward_stack": places.describe_stack(forward),
            **places.describe_module(forward or place),
        }

    def _write_tally(self) -> None:
        """The last one counts. They are written as the job goes, since it may be killed."""
        self._tally_due = time.monotonic() + _SECONDS_BETWEEN_TALLIES
        if self._counts["heard"]:
            counts = {"collectives": self._hook.collectives(), "compiled_regions": self._hook.compiled_regions()}
            counts.update(self._counts, ops=len(self._checked), steps=self._steps)
            counts["sampled"] = self._counts["sampled"] + self._hook.agreeing_repeats()
            unchecked = {reason: sorted(ops) for reason, ops in list(self._unchecked.items())}
            self._log.write({"check": "tally", **counts, "unchecked": unchecked, "environment": log.environment()})

    # Hand-written backward functions.

    def apply_function(self, function: Any, run: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        application = None
        with self._safely(backward.name_of(function)):
            if any(tensor.requires_grad for tensor in flatten(args)) and not _must_not_run_ops():
                place = places.here()
                if self._is_due(hash((id(function), place.site)), hash(tuple(tensors.describe(args)))):
                    application = backward.Application(function, args, kwargs)
        if application is None:
            return run()
        collectives = self._hook.collectives()
        returned = run()
        with self._safely(backward.name_of(function)):
            application.calls_collective = self._hook.collectives() != collectives
            nodes = (tensor.grad_fn for tensor in flatten(returned))
            if node := next((each for each in nodes if getattr(each, "_forward_cls", None) is function), None):
                application.keep_outputs(returned)
                self._forwards[node._sequence_nr()] = place
                self._follow_backward(node, application, place)
        return returned

    def _follow_backward(self, node: Any, application: backward.Application, place: Place) -> None:
        name, waiting, collectives = backward.name_of(application.function), [application], []

        def before(incoming: backward.Gradients) -> None:
            with self._safely(name):
                if waiting and not _must_not_run_ops():
                    waiting[0].keep_incoming(incoming)
                    collectives.append(self._hook.collectives())

        def after(outgoing: backward.Gradients, _incoming: object) -> None:
            with self._safely(name):
                if waiting and collectives:
                    self._check_backward(waiting.pop(), outgoing, collectives[-1], place)

        node.register_prehook(before)
        node.register_hook(after)

    def _check_backward(self, call: backward.Application, given: backward.Gradients, since: int, place: Place) -> None:
        call.calls_collective |= self._hook.collectives() != since
        if record := call.measure(given):
            self._counts["backwards"] += 1
            if fault := self._fault_to_log(record):
                described = self._describe(record["op"], places.here(), call.args, call.outputs, place)
                self._write(record, fault, described, call.saved)

    # Steps.

    def run_backward(self, backward: _events.Backward, run: Callable[[], Any]) -> Any:
        if self._step != self._steps:
            self._enter_step()
        self._has_gradients = self._has_begun = True
        return run()

    def run_scaled_step(self, optimizer: Any, run: Callable[[], Any]) -> Any:
        result = run()
        self._end_step()
        return result

    def run_framework_step(self, step: FrameworkStep, run: Callable[[], Any]) -> Any:
        result = run()
        self._end_step()
        return result

    def before_step(self, optimizer: Any, arguments: _events.StepArguments, frame: FrameType | None) -> None:
        if frame is None or self._thread.optimizer or _adapters.is_allocating_state(frame):
            return
        self._thread.optimizer = id(optimizer)
        if self.is_thorough:
            with self._safely("optimizer.step"):
                updates = self._updates.setdefault(optimizer, precision.Updates())
                updates.begin_step(optimizer)
                self._thread.updates = updates

    def after_step(self, optimizer: Any, frame: FrameType | None) -> None:
        if self._thread.optimizer != id(optimizer):
            return
        updates, self._thread.updates, self._thread.optimizer = self._thread.updates, None, 0
        if updates and updates.place:
            with self._safely("optimizer.step"):
                record = updates.measurement()
                self._write(record, suspicion_of(record), updates.place, updates.saved)
        self._end_step()

    def _end_step(self) -> None:
        if not self._has_gradients:
            return
        self._has_gradients = False
        self._steps += 1
        self._counts["thorough_steps"] += self.is_thorough
        if self.is_thorough or time.monotonic() > self._tally_due:
            with self._safely(""):
                self._write_tally()
        # No op may be heard until the next step is, so it must be entered now.
        if not self.is_thorough:
            self._enter_step()
