"""Reading a compiled program's text: for each operation, its named scopes, source line and FLOPs."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*)")
_CALLED = re.compile(r"(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%?[\w.\-]+)")
_MOVES = ("fusion", "parameter", "constant", "broadcast", "bitcast")


class Operation(NamedTuple):
    """A `container` is a loop, branch or call, whose time belongs to the operations inside it.

    An operation that XLA added has no scope of its own, and `inherits` that of its container.
    """

    scope: str
    source: tuple[str, int] | None
    flops: int
    container: bool
    inherits: bool


class _Instruction(NamedTuple):
    computation: str
    shape: list[int]
    opcode: str
    rest: str
    called: list[str]


def _numbers(pattern: str, text: str) -> list[int]:
    match = re.search(pattern, text)
    return [int(number) for number in re.findall(r"\d+", match[1])] if match else []


def _sources(text: str) -> dict[str, tuple[str, int]]:
    """The innermost line of each stack frame."""
    files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames")[0], re.MULTILINE))
    lines = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", text, re.MULTILINE)
    places = {number: (files[file], int(line)) for number, file, line in lines}
    return {
        n: places[place] for n, place in re.findall(r"^(\d+) \{file_location_id=(\d+)", text, re.MULTILINE)
    }


class _Program:
    def __init__(self, text: str) -> None:
        self.instructions: dict[str, _Instruction] = {}
        self._members: dict[str, list[str]] = {}
        self._caller: dict[str, str] = {}
        self._sources, computation = _sources(text), ""
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                name, shape, opcode, rest = match.groups()
                called = [c for group in _CALLED.findall(rest) for c in re.findall(r"[\w.\-]+", group)]
                self.instructions[name] = _Instruction(
                    computation, _numbers(r"\[(.*?)\]", shape), opcode, rest, called
                )
                self._members.setdefault(computation, []).append(name)
                self._caller.update(dict.fromkeys(called, name))
            elif match := _COMPUTATION.match(line):
                computation = match[1]

    def _inside(self, name: str) -> list[str]:
        """An instruction and those fused into it, last first."""
        own = self.instructions[name]
        fused = (
            [member for c in own.called for member in self._members.get(c, [])]
            if own.opcode == "fusion"
            else []
        )
        return [name, *reversed(fused)]

    def _compiled_flops(self, own: _Instruction, kind: str) -> int:
        """Those of the textbook's convolution, of which our kernels skip the margins."""
        left, right = (self.instructions[name].shape for name in re.findall(r"%([\w.\-]+)", own.rest)[:2])
        backward = {"input_gradient": (left, right), "kernel_gradient": (right, own.shape)}
        output, kernel = backward.get(kind, (own.shape, right))
        (pool,) = _numbers(r"pool = (\d+)", own.rest)
        return 2 * math.prod(output) * pool**2 * math.prod(kernel[:3])

    def _flops(self, name: str) -> int:
        """cuBLAS and cuDNN are calls whose first result is the product's, and whose text has its form."""
        own = self.instructions[name]
        if ours := re.search(r'custom_call_target="simplenn_(largest|outputs|block|\w+_gradient)"', own.rest):
            return self._compiled_flops(own, ours[1])
        call = re.search(r'custom_call_target="__(cublas\$|cudnn\$conv)(\w*)', own.rest)
        if own.opcode not in ("dot", "convolution") and not call:
            return 0
        operands = re.findall(r"%([\w.\-]+)", own.rest)[:2]
        left, right = (self.instructions[operand].shape for operand in operands)
        if own.opcode == "dot" or (call and "cublas" in call[1]):
            axes = _numbers(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]', own.rest)
            return 2 * math.prod(own.shape) * math.prod(left[axis] for axis in axes)
        # The labels of cuDNN's two derivatives are those of the forward convolution.
        backward = {"BackwardInput": (left, right), "BackwardFilter": (right, own.shape)}
        output, kernel = backward.get(call[2] if call else "", (own.shape, right))
        layout = re.findall(r"dim_labels=\w+_(\w+)", own.rest)[0]
        return 2 * math.prod(output) * math.prod(kernel) // kernel[layout.index("o")]

    def operation(self, name: str) -> Operation:
        own, inside = self.instructions[name], self._inside(name)
        flops = {member: self._flops(member) for member in inside}
        # XLA compiles a small loop as one kernel, and then reports nothing from within it.
        container = own.opcode in ("while", "conditional", "call") and "xla_cpu_small_call" not in own.rest
        names = {m: re.search(r'op_name="(jit\([^"]*)"', self.instructions[m].rest) for m in inside}
        scopes = {member: match[1] for member, match in names.items() if match}
        working = [m for m in scopes if self.instructions[m].opcode not in _MOVES]
        votes = collections.Counter(scopes[member].rpartition("/")[0] for member in working)
        if scopes:
            # A fusion counts under its matrix product, or else where most of its arithmetic comes from.
            member = max(scopes, key=lambda m: (flops[m], votes[scopes[m].rpartition("/")[0]]))
            frame = re.search(r"stack_frame_id=(\d+)", self.instructions[member].rest)
            source = frame and self._sources.get(frame[1])
            return Operation(scopes[member], source, sum(flops.values()), container, False)
        caller = self._caller.get(own.computation)
        return Operation(
            self.operation(caller).scope if caller else "", None, sum(flops.values()), container, True
        )


def read_operations(text: str) -> dict[str, Operation]:
    program = _Program(text)
    fused = {c for own in program.instructions.values() if own.opcode == "fusion" for c in own.called}
    running = [name for name, own in program.instructions.items() if own.computation not in fused]
    return {name: program.operation(name) for name in running}
