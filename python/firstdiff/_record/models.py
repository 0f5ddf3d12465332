"""Names the job's modules, and marks the state that they and their optimizers hold at each step.

A model is a live module that no other holds; a parameter is named by its path from there. Where a framework keeps
parameters in flat buffers, the adapters say which spans are whose, and each is marked under the parameter's own name.
Nothing here refers to a tensor, and only weakly to modules, so the job frees its memory on time.
"""

import itertools
import operator
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from .. import _adapters
from .._adapters.layout import Master, Span, part_of
from .._adapters.masters import MasterTable
from .bindings import Role
from .trace import Named, Trace, named_tensors

# Adam's state is twice the size of the parameters, and a difference in it soon shows in them.
_STEPS_BETWEEN_LIGHT_STATES = 32


@dataclass
class Model:
    """A module that no other holds."""

    owner: str
    owner_id: int
    members: list[tuple[weakref.ref[Module], str]] = field(default_factory=list)
    last_called: int = -1
    size: int = 0  # how many modules it holds, with those that a larger model holds too


@dataclass
class Member:
    module: weakref.ref[Module]
    name: int
    class_name: int
    model: Model
    prefix: str


# By the tensor's id: its name, its model and itself.
_Named = dict[int, tuple[str, Model, torch.Tensor]]
# The name, the owner and the tensor of each of an optimizer's parameters.
_Trained = list[Named]
# The name, the owner and the span of each parameter in a flat buffer; and those by the buffer's id.
_Spans = list[tuple[str, int, Span]]
_SpansByBuffer = dict[int, _Spans]
# Each module that one holds, with its name there.
_Tree = list[tuple[Module, str]]


def _trees(modules: list[Module]) -> list[_Tree]:
    """Of those that none of the others holds, the largest first."""
    child_ids = {id(child) for module in modules for _, child in _adapters.children(module)}
    trees = [list(_adapters.walk(module, "", set())) for module in modules if id(module) not in child_ids]
    return sorted(trees, key=len, reverse=True)


def _tensors_of(named: _Named) -> dict[int, torch.Tensor]:
    return {key: tensor for key, (_, _, tensor) in named.items()}


def _version_of(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:
        # One that was made in inference mode has none.
        return 0


class Models:
    def __init__(self, trace: Trace, is_light: bool) -> None:
        self._trace = trace
        self._is_light = is_light
        self.follows_late_end = False
        # The version counters of idle models' tensors, by id. At the light level nothing else shows a write to one.
        self._versions: dict[int, int] = {}
        # Their models. Once one is freed, its tensors' ids may go to others.
        self._version_owners: dict[int, weakref.ref[Module]] = {}
        self._alive: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._members: dict[int, Member] = {}
        self._models: list[Model] = []
        self._is_stale = True
        self._changed: dict[int, weakref.ref[Module]] = {}  # since names were last given
        self._started: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._names: dict[int, tuple[str, Model]] = {}  # by a parameter's id; worked out again in each step
        self._described: set[int] = set()  # the ids of the models whose sharding this step has recorded
        # Set only during the step of a framework that wraps optimizers, and may call each many times. By their ids.
        self.masters: dict[int, list[Master]] | None = None
        self._inferred = MasterTable()

    def add_module(self, module: Module) -> None:
        """For a module that is new, or has a new child. Names are worked out again when they are next needed."""
        self._alive[id(module)] = module
        self._changed[id(module)] = weakref.ref(module)
        self._is_stale = True

    def add_owner(self, module: Module) -> None:
        """For a module that has set a parameter or a buffer. Some do so in every call, which changes no name."""
        if id(module) not in self._alive:
            self.add_module(module)

    def _modules(self) -> list[Module]:
        """From a copy, since other threads may be making modules."""
        return [module for reference in self._alive.valuerefs() if (module := reference()) is not None]

    def member(self, module: Module) -> Member | None:
        """None for a module that holds nothing and belongs to nothing, such as a loss."""
        known = self._members.get(id(module))
        if known is not None and known.module() is module:
            return known
        if self._changed:
            self._name_changed()
        return self._known(module)

    def _known(self, module: Module) -> Member | None:
        known = self._members.get(id(module))
        return known if known is not None and known.module() is module else None

    def _model_of(self, tree: _Tree) -> Model:
        owner = _adapters.class_name([module for module, name in tree if not name][-1])
        return Model(owner, self._trace.id_of(owner))

    def _name_changed(self) -> None:
        """Its cost is that of what has changed, since a job may make modules in every layer's forward."""
        changed = [module for reference in list(self._changed.values()) if (module := reference()) is not None]
        for module in changed:
            if parent := self._known(module):
                for key, child in _adapters.children(module):
                    if (known := self._known(child)) is None or known.model is not parent.model:
                        tree = list(_adapters.walk(child, _adapters.child_name(module, parent.prefix[:-1], key), set()))
                        self._claim(self._members, parent.model, tree, parent.model.size + len(tree))
        for tree in _trees([module for module in changed if self._known(module) is None]):
            self._claim(self._members, self._model_of(tree), tree, len(tree))
        self._changed = {}

    def _claim(self, members: dict[int, Member], model: Model, tree: _Tree, size: int) -> None:
        """A module belongs to the largest model that holds it: a slice of a Sequential must not rename its layers."""
        for module, name in tree:
            held = members.get(id(module))
            is_held = held is not None and held.module() is module and held.model.members[0][0]() is not None
            if held is not None and is_held and (held.model is model or held.model.size >= size):
                continue
            if before := self._known(module):
                model.last_called = max(model.last_called, before.model.last_called)
            reference, prefix = weakref.ref(module), f"{name}." if name else ""
            ids = self._trace.id_of(name), self._trace.id_of(_adapters.class_name(module))
            model.members.append((reference, prefix))
            members[id(module)] = Member(reference, *ids, model, prefix)
        model.size = size

    def live_modules(self) -> list[Module]:
        return self._modules()

    def last_name(self, module: Module) -> tuple[str, str]:
        """The module's prefix and its model's class, as last worked out. It is safe while the module is being freed."""
        known = self._members.get(id(module))
        if known is None or known.class_name != self._trace.id_of(_adapters.class_name(module)):
            return "", _adapters.class_name(module)
        return known.prefix, known.model.owner

    def _refresh(self) -> None:
        self._is_stale, self._changed, self._names, self._described = False, {}, {}, set()
        members: dict[int, Member] = {}
        models = []
        try:
            for tree in _trees(self._modules()):
                models.append(self._model_of(tree))
                self._claim(members, models[-1], tree, len(tree))
        except BaseException:
            # A signal's handler has interrupted it.
            self._is_stale = True
            raise
        self._members, self._models = members, models

    def _named(self, kind: str) -> _Named:
        if self._is_stale:
            self._refresh()
        named: _Named = {}
        for model in self._models:
            for reference, prefix in model.members:
                if (module := reference()) is not None and (table := module.__dict__.get(kind)):
                    for key, tensor in list(table.items()):
                        if tensor is not None and id(tensor) not in named:
                            named[id(tensor)] = prefix + key, model, tensor
        return named

    def _infer_masters(self, optimizer: Any, step: int) -> None:
        if self._inferred.wants_reading(optimizer, step):
            parameters = _tensors_of(self._named_for([optimizer])[0])
            with self._trace.muted(), torch._C._DisableTorchDispatch():
                self._inferred.infer(optimizer, step, parameters)

    def _masters(self, optimizer: Any, named: _Named) -> list[Master]:
        if self.masters is not None:
            return self.masters.get(id(optimizer), [])
        return self._inferred.masters(optimizer, _tensors_of(named)) if self._inferred.has_masters(optimizer) else []

    def copied_by(self, optimizer: Any, step: int) -> list[Any]:
        """The parameters of which the optimizer holds master copies."""
        self._infer_masters(optimizer, step)
        masters = self._masters(optimizer, self._named("_parameters")) if self._inferred.has_masters(optimizer) else []
        return [parameter for master in masters for parameter, _ in master.spans]

    def _spans_by_buffer(self, named: _Named, optimizers: list[Any]) -> _SpansByBuffer:
        buffer_spans: _SpansByBuffer = {}
        for buffer, spans in _adapters.flat_buffers(self._modules()):
            buffer_spans[id(buffer)] = [
                (member.prefix + key, member.model.owner_id, span)
                for module, key, span in spans
                if (member := self.member(module))
            ]
        for master in (master for optimizer in optimizers for master in self._masters(optimizer, named)):
            buffer_spans[id(master.buffer)] = [
                (known[0], known[1].owner_id, span)
                for parameter, span in master.spans
                if (known := named.get(id(parameter)))
            ]
        return buffer_spans

    def _named_for(self, optimizers: list[Any]) -> tuple[_Named, _SpansByBuffer]:
        """At least these optimizers' parameters. With an optimizer for each, naming all each time is quadratic."""
        own = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
        is_plain = not (self._is_stale or self.masters or any(map(self._inferred.has_masters, optimizers)))
        if is_plain and self._names and all(id(each) in self._names for each in own):
            return {id(each): (*self._names[id(each)], each) for each in own}, {}
        named = self._named("_parameters")
        buffer_spans = self._spans_by_buffer(named, optimizers)
        if not buffer_spans and 2 * len(own) < len(named):
            self._names = {key: (name, model) for key, (name, model, _) in named.items()}
        return named, buffer_spans

    def _trained(self, optimizer: Any, named: _Named) -> _Trained:
        id_of = self._trace.id_of
        return [
            (known[0], known[1].owner_id, parameter)
            if (known := named.get(id(parameter)))
            else (f"param_groups[{number}][{index}]", id_of("optimizer"), parameter)
            for number, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
        ]

    def _held_directly(self, optimizer: Any, named: _Named, masters: list[Master]) -> _Trained:
        """ZeRO lends the optimizer other buffers for a moment, so beside a framework's masters only names count."""
        buffers = {id(master.buffer) for master in masters}
        is_framework = bool(masters) and self.masters is not None
        trained = [each for each in self._trained(optimizer, named) if id(each[2]) not in buffers]
        return [each for each in trained if id(each[2]) in named or not is_framework]

    def _updated(self, optimizer: Any, named: _Named) -> _Trained:
        """The model's parameters, also where the optimizer sees only their masters."""
        if not (masters := self._masters(optimizer, named)):
            return self._trained(optimizer, named)
        found = (named.get(id(parameter)) for master in masters for parameter, _ in master.spans)
        copied = [(name, model.owner_id, tensor) for name, model, tensor in filter(None, found)]
        return copied + self._held_directly(optimizer, named, masters)

    def _parts(self, spans: _Spans, suffix: str, buffer: Any) -> _Trained:
        with self._trace.muted(), torch._C._DisableTorchDispatch():
            parts = [(name + suffix, owner, part_of(buffer, span)) for name, owner, span in spans if span.length]
        return [each for each in parts if each[2] is not None]

    def _values(self, parameters: _Trained, buffer_spans: _SpansByBuffer) -> _Trained:
        """What this rank holds of them."""
        values = []
        for each in parameters:
            name, owner, parameter = each
            if id(parameter) in buffer_spans:
                values += self._parts(buffer_spans[id(parameter)], "", parameter)
            elif partition := _adapters.partition_of(parameter):
                buffer, span = partition
                values += self._parts([(name, owner, span)], "", buffer)
            else:
                values.append(each)
        return values

    def _mark_trained(self, role: Role, optimizer: Any, named: _Named, buffer_spans: _SpansByBuffer) -> _Trained:
        """Of a parameter that is gathered later, only this rank's span is up to date."""
        updated = self._updated(optimizer, named)
        late = (master for master in self._masters(optimizer, named) if master.is_gathered_late)
        own = {id(parameter): span for master in late for parameter, span in master.spans}
        values = [] if own else self._values(updated, buffer_spans)
        for name, owner, parameter in updated if own else ():
            if span := own.get(id(parameter)):
                values += self._parts([(name, owner, span._replace(start_in_buffer=span.first))], "", parameter)
            else:
                values += self._values([(name, owner, parameter)], buffer_spans)
        self._trace.mark(role, values)
        return updated

    def _mark_state(self, role: Role, optimizer: Any, named: _Named, buffer_spans: _SpansByBuffer) -> None:
        masters = self._masters(optimizer, named)
        values = []
        for master in masters:
            if master.is_copy:
                values += self._parts(buffer_spans[id(master.buffer)], ".master", master.buffer)
        holders = [("", 0, master.buffer) for master in masters] + self._held_directly(optimizer, named, masters)
        for name, owner, holder in holders:
            state, spans = optimizer.state.get(holder), buffer_spans.get(id(holder))
            for key, value in state.items() if isinstance(state, dict) else ():
                if spans is None:
                    values += named_tensors(f"{name}.{key}", owner, value)
                elif isinstance(value, torch.Tensor) and value.ndim and value.shape == holder.shape:
                    values += self._parts(spans, f".{key}", value)
                else:
                    for part, model in ((part, model) for part, model, span in spans if span.length):
                        values += named_tensors(f"{part}.{key}", model, value)
        self._trace.mark(role, values)

    def _record_sharding(self, named: _Named, trained: _Trained, masters: list[Master]) -> None:
        """Only of the models that are trained: another of the same class would overwrite their facts."""
        owners = {id(named[id(parameter)][1]) for _, _, parameter in trained if id(parameter) in named}
        if owners <= self._described and not masters:
            return
        self._described |= owners
        groups = _adapters.describe_groups(self._modules(), masters)
        for setting, value in _adapters.describe_settings(self._modules(), {id(each) for _, _, each in trained}):
            self._trace.fact(f"setting.{setting}", value)
        with self._trace.muted():
            for key, (name, model, parameter) in self._named("_parameters").items():
                words = _adapters.describe_sharding(parameter) + ([groups[key]] if key in groups else [])
                if words and id(model) in owners:
                    self._trace.fact(f"sharding.{model.owner}.{name}", " ".join(words))

    def _mark_start(self, optimizer: Any, named: _Named, buffer_spans: _SpansByBuffer) -> None:
        if self._started.get(id(optimizer)) is not optimizer:
            self._started[id(optimizer)] = optimizer
            masters = [each for own in self.masters.values() for each in own] if self.masters else []
            self._record_sharding(named, self._updated(optimizer, named), masters)
            self._mark_trained(Role.INITIAL_PARAMETER, optimizer, named, buffer_spans)
            self._mark_state(Role.INITIAL_OPTIMIZER_STATE, optimizer, named, buffer_spans)
        for number, group in enumerate(optimizer.param_groups):
            self._trace.hyperparameters(f"param_groups[{number}]", group)

    def before_framework_step(self, optimizers: list[Any], masters: list[list[Master]]) -> None:
        self.masters = dict(zip(map(id, optimizers), masters, strict=True))
        named = self._named("_parameters")
        buffer_spans = self._spans_by_buffer(named, optimizers)
        for optimizer in optimizers:
            self._mark_start(optimizer, named, buffer_spans)

    def before_step(self, optimizer: Any, step: int, has_gradients: bool = True) -> None:
        if self.masters is None:
            self._infer_masters(optimizer, step)
        named, buffer_spans = self._named_for([optimizer])
        if self.masters is None:
            self._mark_start(optimizer, named, buffer_spans)
        if has_gradients:
            self._mark_gradients(optimizer, named, buffer_spans)

    def mark_gradients(self, optimizer: Any) -> None:
        self._mark_gradients(optimizer, *self._named_for([optimizer]))

    def _mark_gradients(self, optimizer: Any, named: _Named, buffer_spans: _SpansByBuffer) -> None:
        values = []
        for name, owner, parameter in self._trained(optimizer, named):
            # A framework gives a gradient also to a slice of a parameter, which is no leaf.
            may_have_one = (
                parameter.is_leaf or parameter.retains_grad or (self.masters and id(parameter) in buffer_spans)
            )
            if not may_have_one or (gradient := _adapters.gradient_for_optimizer(parameter)) is None:
                continue
            if id(parameter) in buffer_spans:
                values += self._parts(buffer_spans[id(parameter)], "", gradient)
            else:
                values.append((name, owner, gradient))
        self._trace.mark(Role.GRADIENT, values)

    def mark_updated(self, optimizers: list[Any], step: int, with_state: bool) -> None:
        self._mark_updated(optimizers, step, with_state, *self._named_for(optimizers))

    def _mark_updated(
        self, optimizers: list[Any], step: int, with_state: bool, named: _Named, buffer_spans: _SpansByBuffer
    ) -> set[int]:
        """Returns the ids of the parameters."""
        marked: set[int] = set()
        for optimizer in optimizers:
            updated = self._mark_trained(Role.PARAMETER, optimizer, named, buffer_spans)
            if with_state and (not self._is_light or step % _STEPS_BETWEEN_LIGHT_STATES == 0):
                self._mark_state(Role.OPTIMIZER_STATE, optimizer, named, buffer_spans)
            marked.update(id(parameter) for _, _, parameter in updated)
        return marked

    def after_step(self, optimizers: list[Any], called_since: int, follows_a_step: bool, left_out: set[int]) -> None:
        """Marks the optimizers' tensors, and the models that were called since the given step, but for `left_out`.

        Another model counts only where training updates it, as it does an average of the weights. Otherwise it is a
        leftover, which the garbage collector may have taken in one run and not in the other.
        """
        named = self._named("_parameters")
        buffer_spans = self._spans_by_buffer(named, optimizers)
        for key in left_out | self._mark_updated(optimizers, called_since, True, named, buffer_spans):
            named.pop(key, None)
        earlier = {key: version for key, version in self._versions.items() if self._version_owners[key]() is not None}
        self._versions, self._version_owners, self._names, self._described = {}, {}, {}, set()
        # A model that was called while the last step stayed open would otherwise have been called in this one.
        called_since = max(called_since - self.follows_late_end, 0)
        self.follows_late_end = False
        for role, tensors in ((Role.PARAMETER, named), (Role.BUFFER, self._named("_buffers"))):
            due: list[tuple[bool, Named]] = []
            for key, (name, model, tensor) in tensors.items():
                is_idle = model.last_called < called_since
                if is_idle and self._is_light:
                    version = self._versions[key] = _version_of(tensor)
                    self._version_owners[key] = model.members[0][0]
                    if earlier.get(key, version) == version:
                        continue
                    is_idle = False
                elif is_idle and (left_out or key in earlier):
                    # While an optimizer is awaited the step stays open, so a write may come after this step's marks.
                    version = _version_of(tensor)
                    is_idle = earlier.get(key, version) == version
                    if left_out:
                        self._versions[key], self._version_owners[key] = version, model.members[0][0]
                if follows_a_step or not is_idle:
                    due.append((is_idle, (name, model.owner_id, tensor)))
            for is_idle, alike in itertools.groupby(due, operator.itemgetter(0)):
                self._trace.mark(role, self._values([each for _, each in alike], buffer_spans), is_idle)
