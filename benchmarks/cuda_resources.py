"""What does each CUDA kernel take on each SM? Needs nvcc and Triton's cuobjdump, but no GPU.

python benchmarks/cuda_resources.py [SM ...] [--summary]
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

from vllm_mixedq.kernels.cuda import Launch, shared_bytes, shared_limit, unsplit_launches
from vllm_mixedq.schemes.schema import ceil_div

SMS = (75, 80, 86, 89, 90, 100, 120, 121)
SETUP = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))

_MOST_WARPS = {75: 32, 80: 64, 90: 64, 100: 64, 103: 64}
_REGISTERS_A_QUARTER, _REGISTER_GRAIN = 16384, 8
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ +)?([\w.]+)([^;]*);")


@dataclass(frozen=True)
class Compiled:
    """One kernel's machine code."""

    function: str
    types: tuple[str, ...]
    """What it reads, and then what it multiplies in if that is given apart."""
    tokens: int
    registers: int
    stack_bytes: int
    opcodes: list[str]
    main_loop: list[str]

    @property
    def name(self) -> str:
        types = " to ".join(dict.fromkeys(self.types)).lower()
        return " ".join(filter(None, [self.function.removesuffix("_gemm"), str(self.tokens or ""), types]))

    @property
    def tensor_opcodes(self) -> set[str]:
        return {opcode for opcode in self.opcodes if re.match(r"[HQ]MMA", opcode)}

    def launches(self, sm: int) -> list[Launch]:
        """Return the launches that reach this kernel."""
        is_fp8, is_fused = self.types[-1:] == ("Fp8",), len(set(self.types)) == 2
        return [each for each in unsplit_launches(sm, is_fp8) if (each.tokens, each.fused) == (self.tokens, is_fused)]

    def threads(self, launch: Launch) -> int:
        return 32 * launch.depth if self.function == "streaming_gemm" else 128 if self.tokens == 32 else 256

    def shared_bytes(self, launch: Launch) -> int:
        return shared_bytes(launch, self.types[-1] == "Fp8")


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
        code = [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(listing)]
        opcodes = [opcode for _, opcode, _ in code]
        if any(opcode.startswith("STG") for opcode in opcodes):
            function = re.findall(r"mixedq\d+([a-z_]+)", symbol)[0]
            types, tokens = tuple(re.findall(r"Bf16|Fp16|Fp8", symbol)), int(*re.findall(r"Li(\d+)E", symbol))
            kernels.append(Compiled(function, types, tokens, *resources[symbol], opcodes, _main_loop(code)))
    return sorted(kernels, key=lambda kernel: (not kernel.tokens, kernel.tokens, kernel.name))


def _main_loop(code: list[tuple[int, str, str]]) -> list[str]:
    """Return the innermost loop that holds every MMA."""
    mmas = [address for address, opcode, _ in code if re.match(r"[HQ]MMA", opcode)]
    for end, opcode, rest in code if mmas else []:
        target = re.search(r"0x[0-9a-f]+", rest)
        if opcode.startswith("BRA") and target and int(target[0], 16) <= mmas[0] and end > mmas[-1]:
            return [opcode for address, opcode, _ in code if int(target[0], 16) <= address <= end]
    return []


def resident_warps(sm: int, registers: int, threads: int, shared: int) -> int:
    """Return how many warps fit on an SM at once."""
    warps = threads // 32
    by_registers = 4 * (_REGISTERS_A_QUARTER // (32 * _REGISTER_GRAIN * ceil_div(registers, _REGISTER_GRAIN)))
    # From SM80, the driver keeps 1 KiB for each block.
    reserved = 1024 * (sm >= 80)
    by_shared = (shared_limit(sm) + reserved) // max(shared + reserved, 1)
    return warps * min(by_registers // warps, _MOST_WARPS.get(sm, 48) // warps, by_shared)


def usual_footprint(kernel: Compiled, sm: int) -> tuple[int, int]:
    """Return shared bytes and resident warps, with eight warps or with up to three stages."""
    if not kernel.tokens:
        return 0, resident_warps(sm, kernel.registers, 256, 0)
    depth = 8 if kernel.function == "streaming_gemm" else 3
    launch = max(launch for launch in kernel.launches(sm) if launch.depth <= depth)
    shared = kernel.shared_bytes(launch)
    return shared, resident_warps(sm, kernel.registers, kernel.threads(launch), shared)


def print_table(rows: list[list[object]]) -> None:
    rule: list[object] = ["---"] * len(rows[0])
    for row in [rows[0], rule, *rows[1:]]:
        print("|", " | ".join(map(str, row)), "|")
    print()


def print_details(sm: int, kernels: list[Compiled]) -> None:
    rows: list[list[object]] = [[f"SM{sm}", "Registers", "Shared KiB", "Warps", "Spilled bytes", "Main loop", "MMA"]]
    for kernel in kernels:
        shared, warps = usual_footprint(kernel, sm)
        loop, mma = len(kernel.main_loop) or "", " ".join(kernel.tensor_opcodes)
        rows.append([kernel.name, kernel.registers, ceil_div(shared, 1024), warps, kernel.stack_bytes, loop, mma])
    print_table(rows)


def print_summary(by_sm: dict[int, list[Compiled]]) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sms", nargs="*", type=int, default=SMS, metavar="SM")
    parser.add_argument("--summary", action="store_true", help="print one table for all the SMs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            by_sm = {sm: read_kernels(build(sm, Path(folder))) for sm in arguments.sms}
        except SETUP["BuildError"] as reason:
            raise SystemExit(f"no library to inspect: {reason}") from None
    if arguments.summary:
        print_summary(by_sm)
    else:
        for sm, kernels in by_sm.items():
            print_details(sm, kernels)


if __name__ == "__main__":
    main()
