"""Reads a program that XLA has compiled for GPUs: its kernels and collectives, in their order."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "copy-done"),
}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    bits: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


class Kernel(NamedTuple):
    flops: int  # Of matrix products and convolutions.
    bytes: int  # Read and written.


class Collective(NamedTuple):
    """A collective that starts here, and runs beside the kernels until its `Wait`."""

    name: str
    kind: str
    buffers: list[Buffer]  # Whole: a gather's results, or the others' operands.
    group: list[int]  # The devices of one group, by their place in the mesh.

    @property
    def bytes(self) -> int:
        """An all-reduce counts twice, as the reduce-scatter and the all-gather that it is."""
        return sum(x.bytes for x in self.buffers) * (2 if self.kind == "all-reduce" else 1)


class Wait(NamedTuple):
    name: str


Event = Kernel | Collective | Wait


@dataclass(frozen=True)
class _Instruction:
    name: str
    results: list[Buffer]
    opcode: str
    operands: list["_Instruction"]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(x.bytes for x in self.results)

    def find(self, pattern: str, default: str = "") -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else default


_Program = dict[str, list[_Instruction]]


def schedule(text: str, devices: int) -> list[Event]:
    """Returns what one device does in a run of the program, with each loop unrolled."""
    program: _Program = {}
    for entry, name, body in _COMPUTATION.findall(text):
        found: dict[str, _Instruction] = {}
        for own, kind, opcode, inputs, attributes in _INSTRUCTION.findall(body):
            results = [Buffer(_numbers(x), int(bits or 8)) for bits, x in _ARRAY.findall(kind)]
            operands = [found[x] for x in re.findall(r"%([\w.-]+)", inputs)]
            found[own] = _Instruction(own, results, opcode, operands, attributes)
        program["ENTRY" if entry else name] = list(found.values())
    return list(_events(program, "ENTRY", devices))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _events(program: _Program, name: str, devices: int) -> Iterator[Event]:
    for op in program[name]:
        called = op.find(r"(?:body|calls|to_apply)=%([\w.-]+)")
        started = program[called][-1] if op.opcode == "async-start" else op
        if op.opcode in ("while", "call"):
            trips = int(op.find(r'"known_trip_count":\{"n":"(\d+)"', "1"))
            yield from list(_events(program, called, devices)) * trips
        elif (kind := started.opcode.removesuffix("-start")) in COLLECTIVES:
            yield _collective(op.name, kind, started, devices)
            if op.opcode == kind or '"is_sync":true' in op.attributes:
                yield Wait(op.name)
        elif op.opcode in _NO_KERNEL:
            continue
        elif op.opcode.endswith("-done"):
            yield Wait(op.operands[0].name)
        elif op.opcode in ("fusion", "fusion-start"):
            yield Kernel(sum(map(_flops, program[called])), _traffic(program[called]))
        else:
            yield Kernel(_flops(op), _written(op) + sum(x.bytes for x in op.operands))


def _written(op: _Instruction) -> int:
    """The last result of a call to cuBLAS or cuDNN is its scratch space."""
    return op.bytes - (op.results[-1].bytes if op.find(r'target="(__cu)') else 0)


def _collective(name: str, kind: str, op: _Instruction, devices: int) -> Collective:
    buffers = [buffer for operand in op.operands for buffer in operand.results]
    if kind == "all-gather":
        buffers = op.results[-len(buffers) :]
    return Collective(name, kind, buffers, _first_group(op) or list(range(devices)))


def _first_group(op: _Instruction) -> list[int]:
    """XLA writes groups as lists, as a reshaped range, or as axes of a mesh."""
    if listed := op.find(r"replica_groups=\{\{([\d,]+)"):
        return list(_numbers(listed))

    def ordered(size: int, pattern: str) -> np.ndarray:
        shape, _, order = op.find(pattern, str(size)).partition("T")
        ids = np.arange(size).reshape(_numbers(shape))
        return ids.transpose(_numbers(order)) if order else ids

    if shape := _numbers(op.find(r"replica_groups=\[([\d,]+)\]<=")):
        ids = ordered(math.prod(shape), r"<=(\[[\d,]+\](?:T\([\d,]+\))?)")
        return ids.reshape(shape)[0].tolist()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", op.find(r"replica_groups=mesh\[(.*?)\]")))
    shape, axes = tuple(map(int, sizes.values())), op.find(r"replica_groups=mesh.*?\{(.*?)\}")
    ids = ordered(math.prod(shape), r"device_ids=\((\[[\d,]+\]T\([\d,]+\))").reshape(shape)
    chosen = tuple(slice(None) if f"'{axis}'" in axes else 0 for axis in sizes)
    return ids[chosen].ravel().tolist() if sizes else []


def _flops(op: _Instruction) -> int:
    arrays = [x.results[0].shape for x in (op, *op.operands) if x.results]
    if summed := op.find(r'lhs_contracting_dim\w+"?[=:][\[{](.*?)[\]}]'):
        return 2 * math.prod(arrays[0]) * math.prod(arrays[1][axis] for axis in _numbers(summed))
    if labels := op.find(r"dim_labels=\w+_(\w+)->"):
        kind = op.find(r"convBackward(\w+)")
        output, kernel = {"": (0, 2), "Input": (1, 2), "Filter": (2, 0)}[kind]
        outputs = arrays[kernel][labels.index("o")]
        return 2 * math.prod(arrays[output]) * math.prod(arrays[kernel]) // outputs
    return 0


def _traffic(fused: list[_Instruction]) -> int:
    """Returns the bytes that a fusion moves. Of a sliced array, only the slice counts."""
    read = {op.name: op.bytes for op in fused if op.opcode == "parameter"}
    written = _written(fused[-1])
    for op in (op for op in fused if op.operands):
        source = op.operands[0]
        while source.opcode == "bitcast":
            source = source.operands[0]
        if source.name in read and op.opcode in ("dynamic-slice", "gather"):
            read[source.name] = op.bytes
        elif source.name in read and op.opcode in ("dynamic-update-slice", "scatter"):
            update = op.operands[-1 if op.opcode == "scatter" else 1]
            read[source.name], written = 0, written - op.bytes + update.bytes
    return sum(read.values()) + max(written, 0)
