"""Read a `cuobjdump -sass` listing: find its main loop, and writes to the registers of a running `wgmma`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

TENSOR_CORE = re.compile(r"(UTC)?[HIQO]G?MMA")

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_REGISTER = re.compile(r"R(\d+)")
_PREDICATE = re.compile(r"!?U?P\w+")
_WGMMA = re.compile(r"[HIQ]GMMA\.64x(\d+)x")
# Their first operand is a register that they only read.
_READERS = ("WARPSYNC", "BAR", "NANOSLEEP", "RET")
_REGISTERS_WRITTEN = ((re.compile(r"\.128|T?88\.4"), 4), (re.compile(r"\.[USF]?64|\.WIDE|T?88\.2|^CS2R$"), 2))
_LEFT_OPERAND_REGISTERS = 4
# A wait can leave at most seven groups running, so a `wgmma` with this many after it is as old as any.
_MAX_PENDING_GROUPS = 8


class Instruction(NamedTuple):
    """One line of a listing."""

    address: int
    opcode: str
    operands: tuple[str, ...]
    is_predicated: bool = False

    def __str__(self) -> str:
        return f"{self.address:#06x} {self.opcode} {', '.join(self.operands)}"

    @property
    def target(self) -> int | None:
        """The address that a branch goes to."""
        return int(self.operands[-1], 16) if self.opcode.startswith(("BRA", "CALL")) else None

    @property
    def written(self) -> range:
        """The general registers that take the result. A predicate can come before them, as in `SHFL PT, R0`."""
        first = next((operand for operand in self.operands if not _PREDICATE.fullmatch(operand)), "")
        register = _REGISTER.fullmatch(first)
        if not register or self.opcode.startswith(_READERS) or re.match(r"\w*SETP|R2P|FCHK", self.opcode):
            return range(0)
        count = next((count for pattern, count in _REGISTERS_WRITTEN if pattern.search(self.opcode)), 1)
        return range(int(register[1]), int(register[1]) + count)


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), opcode, tuple(map(str.strip, operands.split(","))), bool(predicate))
        for address, predicate, opcode, operands in _INSTRUCTION.findall(listing)
    ]


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """Return the innermost loop that uses the tensor cores, or nothing if there is none."""
    loops = []
    for branch in code:
        # Blackwell's compiler can wrap one instruction in a loop of its own, to make its operands uniform.
        if branch.opcode != "BRA.U.ANY" and (start := branch.target) is not None:
            body = [other for other in code if start <= other.address <= branch.address]
            opcodes = {other.opcode for other in body}
            # A wait on a barrier is laid out after the kernel's end, and jumps back from there.
            if "EXIT" not in opcodes and any(map(TENSOR_CORE.match, opcodes)):
                loops.append(body)
    return min(loops, key=len, default=[])


def wgmma_hazards(code: list[Instruction]) -> list[Instruction]:
    """Return the instructions that, on some path, write a `wgmma`'s sums or left operand before it is waited for."""
    places = {instruction.address: place for place, instruction in enumerate(code)}
    hazards: set[Instruction] = set()
    for place, instruction in enumerate(code):
        if not (shape := _WGMMA.match(instruction.opcode)):
            continue
        # A thread holds half of a row of sums. A left operand in shared memory has no registers.
        sums, left = (_REGISTER.match(operand) for operand in instruction.operands[:2])
        in_use = {
            int(first[1]) + offset
            for first, count in ((sums, int(shape[1]) // 2), (left, _LEFT_OPERAND_REGISTERS))
            if first
            for offset in range(count)
        }
        for later in _until_waited_for(code, places, place):
            # The tensor cores take their own instructions in order.
            if not _WGMMA.match(later.opcode) and in_use.intersection(later.written):
                hazards.add(later)
    return sorted(hazards)


def _until_waited_for(code: list[Instruction], places: dict[int, int], start: int) -> Iterator[Instruction]:
    """Yield all that can run from the `wgmma` at `start` on, while it may be unfinished.

    `gsb0` closes a group of them, and `WARPGROUP.DEPBAR.LE gsb0, k` waits for all but the newest k groups.
    """
    paths, seen = [(start, 0)], set()
    while paths:
        place, closed_groups = state = paths.pop()
        if state in seen or place == len(code):
            continue
        seen.add(state)
        instruction = code[place]
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            if not instruction.is_predicated and closed_groups > int(instruction.operands[1], 16):
                continue
        elif instruction.operands[-1] == "gsb0":
            closed_groups = min(closed_groups + 1, _MAX_PENDING_GROUPS)
        yield instruction
        if instruction.target is not None:
            paths.append((places[instruction.target], closed_groups))
        is_jump = instruction.opcode in ("BRA", "EXIT") or instruction.opcode.startswith("RET")
        if not is_jump or instruction.is_predicated or _PREDICATE.fullmatch(instruction.operands[0]):
            paths.append((place + 1, closed_groups))
