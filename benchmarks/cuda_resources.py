"""What does each CUDA kernel take on each SM? Needs nvcc and Triton's cuobjdump, but no GPU.

python benchmarks/cuda_resources.py [SM ...]

Everything here is counted from the machine code and the default launches. Nothing is timed.
"""

import argparse
import importlib.util
import os
import re
import runpy
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vllm_mixedq.kernels.cuda import launches
from vllm_mixedq.kernels.cuda.launches import GemmShape, GpuProperties, LaunchConfig, Weights
from vllm_mixedq.kernels.cuda.layout import STEP_COLS, TILE_ROWS
from vllm_mixedq.schemes.schema import FP8_G128, ceil_div

SMS = (75, 80, 86, 89, 90, 100, 120, 121)
SETUP = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
CARDS = {80: ("A100", 108), 90: ("H100", 132)}
"""A card of each SM whose counts are printed in full, and how many SMs it has."""
LLAMA_SHAPES = {
    "8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "70B": ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
}

_MOST_WARPS = {75: 32, 80: 64, 90: 64, 100: 64, 103: 64}
_REGISTERS_A_QUARTER, _REGISTER_GRAIN = 16384, 8
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ +)?([\w.]+)([^;]*);")
_MMA = re.compile(r"[HQ]MMA")
_HALF_RATE = ("LOP3", "SHF", "PRMT", "IADD", "VIADD", "LEA", "SEL", "ISETP", "MOV", "IMNMX", "VIMNMX")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


@dataclass(frozen=True)
class Compiled:
    """One kernel's machine code."""

    function: str
    is_packed: bool
    """It reads weights in lane order, and has a main loop for each type of code."""
    is_grouped: bool
    """It is the form of a tiled FP8 kernel that gathers an expert's tokens."""
    types: tuple[str, ...]
    """What it reads, and then what it multiplies in if that is given apart."""
    tokens: int
    registers: int
    stack_bytes: int
    opcodes: list[str]
    main_loops: list[list[Instruction]]

    @property
    def name(self) -> str:
        types = " to ".join(dict.fromkeys(self.types)).lower()
        words = (
            self.function.removesuffix("_gemm"),
            "packed" * self.is_packed,
            "experts" * self.is_grouped,
            str(self.tokens or ""),
            types,
        )
        return " ".join(filter(None, words))

    @property
    def tensor_opcodes(self) -> set[str]:
        return set(filter(_MMA.match, self.opcodes))

    def weights(self, bits: int = 5) -> Weights:
        return Weights(
            frozenset([bits] if self.is_packed else []), FP8_G128 if self.types[-1] == "Fp8" else None, self.is_grouped
        )

    def launches(self, sm: int) -> list[LaunchConfig]:
        """Return the launches that reach this kernel."""
        wanted = self.tokens, len(set(self.types)) == 2
        return [each for each in launches.unsplit_launches(sm, self.weights()) if (each.tokens, each.fused) == wanted]

    def resident_warps(self, sm: int, launch: LaunchConfig, bits: int = 5) -> int:
        weights = self.weights(bits)
        threads, shared = launches.block_threads(launch, weights), launches.shared_bytes(launch, weights)
        return resident_warps(sm, self.registers, threads, shared)

    def loops_by_element(self) -> dict[str, list[Instruction]]:
        """Return the main loops of a kernel for lane order, from SM80, by the type of their codes."""
        loops = {}
        for loop in self.main_loops:
            copies = [each.opcode for each in loop if each.opcode.startswith("LDGSTS")]
            chunks = sum(".128" in opcode for opcode in copies)
            # A tiled kernel's threads also copy their share of the tokens.
            bits = chunks - (self.tokens // 8 if self.function == "tiled_gemm" else 0)
            # Only integers copy their scales 8 bytes at a time. FP4 copies a word for each of a lane's groups.
            is_integer = any(".64" in opcode for opcode in copies)
            loops[f"int{bits}" if is_integer else "mxfp4" if len(copies) == chunks + 1 else "nvfp4"] = loop
        return dict(sorted(loops.items()))


def build(sm: int, folder: Path) -> Path:
    library = folder / f"sm{sm}.so"
    SETUP["compile_cuda"](library, {sm: False})
    return library


def cuobjdump(*arguments: str | Path) -> str:
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise SystemExit("cuobjdump comes with Triton; install it")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"NVDISASM_PATH": str(tools), "PATH": f"{tools}:{os.environ['PATH']}"}
    return subprocess.check_output([tools / "cuobjdump", *arguments], text=True, env=environment)


def read_kernels(library: Path) -> list[Compiled]:
    """Return the kernels of a library for one SM, without those that only trap there."""
    usage = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", cuobjdump("-res-usage", library))
    resources = {symbol: (int(registers), int(stack)) for symbol, registers, stack in usage}
    kernels = []
    for listing in cuobjdump("-sass", library).split("Function : ")[1:]:
        symbol = listing.split()[0]
        code = [Instruction(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(listing)]
        opcodes = [each.opcode for each in code]
        if any(opcode.startswith(("STG", "ST.")) for opcode in opcodes):
            function, is_packed = re.findall(r"mixedq\d+([a-z_]+)", symbol)[0], "PackedParts" in symbol
            types, tokens = tuple(re.findall(r"(Bf16|Fp16|Fp8)E", symbol)), int(*re.findall(r"Li(\d+)E", symbol))
            is_grouped = "Lb1E" in symbol and not is_packed
            kernels.append(
                Compiled(function, is_packed, is_grouped, types, tokens, *resources[symbol], opcodes, _main_loops(code))
            )
    return sorted(kernels, key=lambda kernel: (not kernel.tokens, kernel.is_packed, kernel.tokens, kernel.name))


def _main_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """Return each innermost loop that holds an MMA, with the branches that it may skip."""
    mmas, spans = [each.address for each in code if _MMA.match(each.opcode)], []
    for end, opcode, operands in code:
        target = re.search(r"0x[0-9a-f]+", operands)
        if opcode.startswith("BRA") and target:
            start = int(target[0], 16)
            if any(start <= address < end for address in mmas) and (not spans or start > spans[-1][1]):
                spans.append((start, end))
    return [[each for each in code if start <= each.address <= end] for start, end in spans]


def per_weight(loop: list[Instruction]) -> tuple[float, float]:
    """Return a step's instructions for each of a lane's weights: all, and those on the half-rate integer pipe."""
    weights = TILE_ROWS * STEP_COLS / 32
    return len(loop) / weights, sum(each.opcode.startswith(_HALF_RATE) for each in loop) / weights


def resident_warps(sm: int, registers: int, threads: int, shared: int) -> int:
    """Return how many warps fit on an SM at once."""
    warps = threads // 32
    by_registers = 4 * (_REGISTERS_A_QUARTER // (32 * _REGISTER_GRAIN * ceil_div(registers, _REGISTER_GRAIN)))
    # From SM80, the driver keeps 1 KiB for each block.
    reserved = 1024 * (sm >= 80)
    by_shared = (launches.shared_limit(sm) + reserved) // max(shared + reserved, 1)
    return warps * min(by_registers // warps, _MOST_WARPS.get(sm, 48) // warps, by_shared)


def kib_in_flight(kernel: Compiled, sm: int, bits: int, n: int, k: int) -> float:
    """Return the codes that the default launch keeps requested, as a mean over the card's SMs in its first wave."""
    sm_count, weights = CARDS[sm][1], kernel.weights(bits)
    launch = launches.default_launch(GemmShape(kernel.tokens, n, k, weights), GpuProperties(sm, sm_count, sm), False)
    warps = ceil_div(n, launches.block_rows(launch, weights)) * launch.splits * launch.depth
    steps_a_warp = k // STEP_COLS / (launch.splits * launch.depth // launch.row_warps)
    steps = min(launches.streamed_steps(bits), steps_a_warp)
    return min(warps / sm_count, kernel.resident_warps(sm, launch, bits)) * steps * TILE_ROWS * STEP_COLS * bits / 8192


def packed_kernel(kernels: list[Compiled], tokens: int, type: str = "Bf16") -> Compiled:
    return next(each for each in kernels if each.is_packed and (each.tokens, each.types[0]) == (tokens, type))


def usual_footprint(kernel: Compiled, sm: int) -> tuple[int, int]:
    """Return shared bytes and resident warps, with eight warps or with up to three stages, and 5 bits if packed."""
    if not kernel.tokens:
        return 0, resident_warps(sm, kernel.registers, 256, 0)
    depth = 8 if kernel.function == "streaming_gemm" else 3
    launch = max(launch for launch in kernel.launches(sm) if launch.depth <= depth)
    return launches.shared_bytes(launch, kernel.weights()), kernel.resident_warps(sm, launch)


def print_table(rows: list[list[object]]) -> None:
    rule: list[object] = ["---"] * len(rows[0])
    for row in [rows[0], rule, *rows[1:]]:
        print("|", " | ".join(map(str, row)), "|")
    print()


def print_footprints(by_sm: dict[int, list[Compiled]]) -> None:
    cells: dict[str, dict[int, str]] = {}
    for sm, kernels in reversed(by_sm.items()):
        for kernel in kernels:
            shared, warps = usual_footprint(kernel, sm)
            cells.setdefault(kernel.name, {})[sm] = f"{kernel.registers}/{ceil_div(shared, 1024)}/{warps}"
    for sm, kernels in by_sm.items():
        for kernel in (kernel for kernel in kernels if kernel.tokens):
            (opcode,) = kernel.tensor_opcodes
            cells.setdefault(f"{kernel.types[-1].lower()} instruction", {})[sm] = ".".join(opcode.split(".")[:2])
    rows: list[list[object]] = [[name, *(cell.get(sm, "") for sm in by_sm)] for name, cell in cells.items()]
    spills = [sum(kernel.stack_bytes for kernel in kernels) for kernels in by_sm.values()]
    print_table([["Registers/shared KiB/warps", *(f"SM{sm}" for sm in by_sm)], *rows, ["spilled bytes", *spills]])


def print_counts(sm: int, kernels: list[Compiled]) -> None:
    """Print each type's instructions for a weight (with those on the integer pipe), and the least KiB in flight."""
    columns = {"1 to 8 tokens": (8, "Bf16"), "in fp16": (8, "Fp16"), "16 tokens": (16, "Bf16"), "64": (64, "Bf16")}
    loops = [packed_kernel(kernels, *which).loops_by_element() for which in columns.values()]
    flights = [f"KiB in flight an SM, Llama-3-{model} on an {CARDS[sm][0]}" for model in LLAMA_SHAPES]
    rows: list[list[object]] = [[f"SM{sm}: instructions a weight (integer)", *columns, *flights]]
    for element in loops[0]:
        counts = ["{:.2f} ({:.2f})".format(*per_weight(each[element])) for each in loops]
        least = [
            min(kib_in_flight(packed_kernel(kernels, 8), sm, int(element[-1]), *shape) for shape in shapes)
            for shapes in LLAMA_SHAPES.values()
        ]
        rows.append([element, *counts, *map(int, least)])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sms", nargs="*", type=int, default=SMS, metavar="SM")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            by_sm = {sm: read_kernels(build(sm, Path(folder))) for sm in arguments.sms}
        except SETUP["BuildError"] as reason:
            raise SystemExit(f"no library to inspect: {reason}") from None
    print_footprints(by_sm)
    for sm in sorted(CARDS.keys() & by_sm.keys()):
        print_counts(sm, by_sm[sm])


if __name__ == "__main__":
    main()
