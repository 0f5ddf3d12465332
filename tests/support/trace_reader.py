"""A strict second reader of traces, written from docs/internals/trace-format.md, sharing no code with the library."""

import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

KINDS = ("compute", "view", "allocate", "entry", "first seen", "escape", "reseed", "launch", "wait", "mark", "region")
ROLES = (
    *(None, "loss", "gradient", "parameter", "buffer", "optimizer state", "module output", "model output"),
    *("leaf gradient", "initial parameter", "initial optimizer state", "model input", "hyperparameters"),
    *("final", "saved", "read out", "watched"),
)
PHASES = ("setup", "data", "forward", "backward", "optimizer", "other")
PATTERNS = ("exchange", "elementwise", "broadcast", "send", "receive", "barrier")
USES = ("reads", "writes", "base", "view", "destination")
EVIDENCE = ("not read", "unreadable", "digest", "statistics", "values")
DEVICES = ("cpu", "cuda", "other")
WIDTHS = (
    {"unknown": 0, "float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}
    | dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 1)
    | {"bool": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8, "uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8}
    | {"complex32": 4, "complex64": 8, "complex128": 16}
)
DTYPES = tuple(WIDTHS)
NONDETERMINISTIC, COPIES, PARTIAL = 2, 4, 8


def mix(state, value):
    state = (state * 0x9E3779B97F4A7C15 + value + 1) % 2**64
    state = (state ^ state >> 32) * 0xD6E8FEB86659FD93 % 2**64
    return state ^ state >> 32


def hash_bytes(data):
    state = mix(0, len(data))
    for start in range(0, len(data), 8):
        state = mix(state, int.from_bytes(data[start : start + 8], "little"))
    return state


def unzigzag(number):
    return -(number + 1) // 2 if number % 2 else number // 2


class Cursor:
    def __init__(self, data):
        self.data, self.at = data, 0

    def __bool__(self):
        return self.at < len(self.data)

    def take(self, size):
        self.at += size
        assert self.at <= len(self.data)
        return self.data[self.at - size : self.at]

    def unpack(self, layout):
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def varint(self):
        number = shift = 0
        while True:
            byte = self.data[self.at]
            self.at += 1
            number |= (byte & 127) << shift
            shift += 7
            if byte < 128:
                return number

    def varints(self, count):
        return tuple(self.varint() for _ in range(count))

    def signed(self):
        return unzigzag(self.varint())

    def record(self):
        return Cursor(self.take(self.varint()))


class Frame(NamedTuple):
    file: str
    function: str
    line: int


class Draw(NamedTuple):
    generator: int
    seed: int
    before: int
    after: int


class Collective(NamedTuple):
    pattern: str
    group: str
    size: int
    rank: int
    peer: int
    tag: int
    sequence: int
    visible_wait: bool


class Memory(NamedTuple):
    address: int
    born: int
    pool: int
    is_held: bool


@dataclass
class Access:
    slot: str
    use: str
    evidence: str
    storage: int
    offset: int
    age: int
    dtype: str
    device: str
    shape: tuple
    strides: tuple
    global_shape: tuple | None
    global_offset: tuple | None
    signs: int
    digest: int | None = None
    values: bytes | None = None
    flags: int = 0
    norm: float | None = None
    largest: float | None = None
    sketch: tuple = ()
    memory: Memory | None = None
    is_reused: bool = False
    table_rows: tuple | None = None

    @property
    def content(self):
        return self.digest if self.values is None else self.values


class Op(SimpleNamespace):
    """Has its site's fields too."""

    @property
    def reads(self):
        return [access for access in self.accesses if access.use == "reads"]

    @property
    def writes(self):
        return [access for access in self.accesses if access.use == "writes"]


class Process:
    def __init__(self, path):
        self.path, self.ops, self.summaries, self.fact_history, self.fate = path, [], {}, [], "killed"
        self._strings, self._stacks, self._layouts, self._sites = [""], [()], [None], [None]
        file = Cursor(path.read_bytes())
        magic, self.version, checksum = file.unpack("8sII")
        assert (magic, checksum, self.version in (1, 2, 3)) == (b"\x89FDT\r\n\x1a\n", zlib.crc32(file.data[:12]), True)
        self._next_serial, self._pointers = 1, []
        number = 0
        while len(file.data) - file.at >= 60 and self._read_chunk(file, number):
            number += 1
        self._follow_pointers()
        self.facts = {key: value for key, value, _ in self.fact_history}
        self.rank = int(self.facts.get("process.rank", 0))

    def find(self, name=None, **fields):
        wanted = fields if name is None else {"name": name, **fields}
        return [op for op in self.ops if all(getattr(op, key) == value for key, value in wanted.items())]

    def one(self, name=None, **fields):
        (op,) = self.find(name, **fields)
        return op

    def linked(self, op):
        return self.ops[op.link - 1]

    def _follow_pointers(self):
        for serial, _, segment, start, end, _ in self._pointers:
            if segment >= self._pointers[-1][-1]:
                name = f"{self.path.stem.replace('process', 'ops')}-{segment}.fdt"
                self._next_serial = serial
                assert self._read_chunk(Cursor(self.path.with_name(name).read_bytes()[start:end]), None)

    def _read_chunk(self, file, expected_number):
        header = file.take(60)
        magic, kind, codec, number, count, identity, step, serial, *rest = struct.unpack("<4sHHIIQQQIIIII", header)
        packed_size, unpacked_size, plain_size, checksum, header_checksum = rest
        assert (magic, codec, header_checksum) == (b"FDCK", 1, zlib.crc32(header[:56]))
        assert expected_number in (None, number)
        assert self.path.name.endswith(f"-{identity:016x}.fdt")
        if file.at + packed_size + plain_size > len(file.data):
            return False
        stored = file.take(packed_size + plain_size)
        unpacked, plain = Cursor(zlib.decompress(stored[:packed_size])), Cursor(stored[packed_size:])
        assert (zlib.crc32(stored), len(unpacked.data)) == (checksum, unpacked_size)
        if kind == 1:
            while unpacked:
                self._define(unpacked.varint(), unpacked.record())
        elif kind == 2:
            assert serial == self._next_serial
            self._last = SimpleNamespace(storage=unpacked.varint(), module_call=0, microseconds=0)
            for _ in range(count):
                self.ops.append(self._read_op(unpacked.record(), plain, step))
                self._next_serial += 1
        elif kind == 5:
            self._pointers.append(unpacked.varints(6))
        elif kind == 3:
            names = ("ending", "roles", "kinds", "computed", "unreadable", "unreadable_roles", "not_finite", "launches")
            self.summaries[step] = dict(zip(names, unpacked.varints(8), strict=True))
            self.summaries[step]["digests"] = list(unpacked.unpack(f"{unpacked.varint()}Q"))
            self.summaries[step]["streams"] = unpacked.varint() if unpacked else 0
        else:
            self.fate = {1: "finished", 2: "raised"}[unpacked.varint()]
        assert not unpacked and not plain
        return True

    def _define(self, table, record):
        def string():
            return self._strings[record.varint()]

        if table == 1:
            self._strings.append(record.take(len(record.data)).decode(errors="surrogateescape"))
        elif table == 2:
            callers = self._stacks[record.varint()]
            self._stacks.append((Frame(string(), string(), record.varint()), *callers))
        elif table == 3:
            dtype, device, _, count, is_shard = record.varints(5)
            shape, strides = record.varints(count), tuple(map(unzigzag, record.varints(count)))
            place = (record.varints(count), record.varints(count)) if is_shard else (None, None)
            signs = record.varint() if record else 0
            self._layouts.append((DTYPES[dtype], DEVICES[device], shape, strides, *place, signs))
        elif table == 4:
            site = {"kind": KINDS[record.varint()], "role": ROLES[record.varint()], "phase": PHASES[record.varint()]}
            site.update(name=string(), overload=string(), parameters=string().split(","))
            site.update(stack=self._stacks[record.varint()], forward_stack=self._stacks[record.varint()])
            site.update(node=string(), module=string(), module_class=string(), autocast=DTYPES[record.varint()])
            site.update(traits=record.varint(), thread=record.varint(), stream=record.varint())
            self._sites.append(site)
        else:
            self.fact_history.append((string(), string(), record.varint()))
        assert not record

    def _read_op(self, record, plain, step):
        op = Op(**self._sites[record.varint()], step=step, serial=self._next_serial, arguments={})
        flags = record.varint()
        op.threw, op.inferred = bool(flags & 32), bool(flags & 64)
        op.link = op.serial - record.varint() if flags & 1 else None
        self._last.module_call += record.signed() if flags & 2 else 0
        op.module_call = self._last.module_call if flags & 2 else None
        op.loader = record.varint() if flags & 4 else None
        op.draw = Draw(*record.varints(2), *record.unpack("QQ")) if flags & 8 else None
        op.collective = self._read_collective(record) if flags & 16 else None
        op.microseconds = self._last.microseconds = self._last.microseconds + plain.varint()
        for _ in range(record.varint()):
            slot, kind = divmod(record.varint(), 4)
            value = record.unpack("d")[0] if kind == 1 else record.signed()
            value = self._strings[value] if kind == 3 else bool(value) if kind == 2 else value
            op.arguments.setdefault(_slot_name(op, slot), []).append(value)
        op.accesses = [self._read_access(record, plain, op) for _ in range(record.varint())]
        op.time, op.after = self._read_order(record, op) if flags & 128 else (None, {})
        op.rows = self._read_rows(plain.record()) if flags & 512 else None
        assert not record
        return op

    @staticmethod
    def _read_rows(record):
        kind, width, columns, flags = record.varints(4)
        items = []
        while record:
            items.append(record.unpack({1: "IIB", 2: "6f", 3: "6f", 5: "I"}[kind]))
        return SimpleNamespace(kind=kind, width=width, columns=columns, flags=flags, items=items)

    def _read_order(self, record, op):
        time = record.varint()
        after = dict(record.varints(2) for _ in range(record.varint()))
        for access in op.accesses:
            if tag := record.varint():
                address, age = record.varint(), record.signed()
                access.memory = Memory(address, time - age if age else 0, tag // 4, bool(tag & 2))
        return time, after

    def _read_collective(self, record):
        pattern, group, size, rank = record.varints(4)
        peer, tag, sequence, visible = record.signed(), record.signed(), record.varint(), record.varint()
        return Collective(PATTERNS[pattern], self._strings[group], size, rank, peer, tag, sequence, bool(visible))

    def _read_access(self, record, plain, op):
        slot, tag, layout, coded_storage, offset, age = record.varints(6)
        storage, is_relative = divmod(coded_storage, 2)
        if is_relative:
            storage = self._last.storage = self._last.storage + unzigzag(storage)
        access = Access(
            _slot_name(op, slot), USES[tag % 8], EVIDENCE[tag // 8 % 8], storage, offset, age, *self._layouts[layout]
        )
        access.is_reused = bool(tag & 64)
        if tag & 128:
            access.table_rows = plain.unpack("QQ")
        elif access.evidence == "values":
            access.values = plain.take(math.prod(access.shape) * WIDTHS[access.dtype])
        elif access.evidence == "digest":
            (access.digest,) = plain.unpack("Q")
        elif access.evidence == "statistics":
            access.digest, access.flags, access.norm, access.largest = plain.unpack("QBff")
            access.sketch = plain.unpack("16f")
        return access


def _slot_name(op, slot):
    return {126: "result", 127: "hidden"}.get(slot) or op.parameters[slot]


def read_run(folder):
    """Every process that left a file, by rank."""
    return sorted(map(Process, Path(folder).glob("process-*.fdt")), key=lambda process: process.rank)


def problems_of(folder):
    return [path.read_text() for path in Path(folder).glob("problem-*")]


def read_process(folder):
    """The only process of a run in which nothing went wrong."""
    assert problems_of(folder) == []
    (process,) = read_run(folder)
    return process
