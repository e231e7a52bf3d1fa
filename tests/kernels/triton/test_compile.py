"""What the compiler makes of real launch plans, on each SM, with no driver."""

import re

import pytest
import torch

from tests.kernels.triton.cases import assert_no_wgmma_hazard
from vllm_mixedq.kernels.triton import sass
from vllm_mixedq.kernels.triton.launch import grouped_tiles
from vllm_mixedq.kernels.triton.launch.devices import has_async_mma, shared_memory_limit
from vllm_mixedq.kernels.triton.launch.grouped_launch import plan_grouped
from vllm_mixedq.kernels.triton.launch.kernel import (
    DEPENDENT_LAUNCH,
    plan_input_quantization,
    plan_launches,
    problem_of,
)
from vllm_mixedq.kernels.triton.launch.plain_experts import plan_plain_experts
from vllm_mixedq.kernels.triton.launch.tiles import every_tiling
from vllm_mixedq.kernels.triton.offline import compile_launch, empty_grouped_operands, empty_operands
from vllm_mixedq.schemes.names import parse_input

BF16, FP16 = torch.bfloat16, torch.float16
N, K = 4096, 4096
FIRST_PTX_OF_A_MENDED_PTXAS = (9, 3)
_WIDE_LOAD = re.compile(r"UTMALDG|LDG(STS)?\..*(64|128)")


def _compiled_gemm(operands):
    return _compiled(plan_launches(operands)[1], operands.target.sm)


def _compiled_grouped_gemm(operands):
    return _compiled(plan_grouped(operands).launches, operands.target.sm)


def _experts(weight, input, sm, tokens, dtype=BF16, rows=1536, cols=2048):
    return empty_grouped_operands(empty_operands(weight, input, sm, (tokens, rows, cols), dtype), 128, 8)


def _compiled(launches, sm):
    """Compile every launch of the plan, check what holds for all of them, and return the GEMM."""
    found = None
    for launch in launches:
        binary = compile_launch(launch, sm)
        label = f"{launch.function.__name__} {launch.arguments.get('TILES', '')}"
        assert binary.stack_bytes == binary.scratch_bytes == 0, label
        assert binary.shared_bytes <= shared_memory_limit(sm), label
        assert binary.tensor_memory_columns <= 512, label
        assert_no_wgmma_hazard(binary, label)
        if sm < 89:
            assert not re.search(r"e4m3|e5m2", re.sub(r"(?s)\.section.*|//[^\n]*", "", binary.ptx)), label
        if "TILES" in launch.arguments:
            found = binary
    return found


def _assert_fit(launches, sm):
    for launch in launches:
        binary = compile_launch(launch, sm)
        assert binary.shared_bytes <= shared_memory_limit(sm)
        assert_no_wgmma_hazard(binary, launch.function.__name__)


def _instruction(binary):
    (name,) = {opcode.partition(".")[0] for opcode in binary.tensor_core_opcodes} or {None}
    return name


def _assert_loads_vectors(binary):
    assert any(map(_WIDE_LOAD.match, binary.main_loop or binary.opcodes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight", "input", "sm", "tokens", "instruction"),
    [
        ("fp8_block", "none", 75, 1, None),
        ("fp8_block", "none", 80, 1, "HMMA"),
        ("int8_channel", "int8_token", 86, 4096, "IMMA"),
        ("fp8_channel", "fp8_token", 89, 32, "QMMA"),
        ("fp8_block", "fp8_g128", 90, 16, "QGMMA"),
        ("fp8_block", "fp8_g128", 90, 4096, "QGMMA"),
        ("int4_g32_zp", "none", 90, 4096, "HGMMA"),
        ("nvfp4", "nvfp4", 100, 16, "UTCOMMA"),
        ("mxfp8", "mxfp8", 120, 16, "QMMA"),
        ("fp8_block", "fp8_g128", 121, 1, "QMMA"),
    ],
)
def test_the_main_kernels(weight, input, sm, tokens, instruction):
    binary = _compiled_gemm(empty_operands(weight, input, sm, (tokens, N, K), FP16 if sm == 75 else BF16))
    assert _instruction(binary) == instruction
    _assert_loads_vectors(binary)
    assert any(opcode.startswith("UTMALDG") for opcode in binary.opcodes) == (sm >= 90 and tokens >= 64)
    if sm in (89, 90) and input.startswith("fp8"):
        # These cards' FP8 sums are short, so each step must end in float32 arithmetic.
        assert binary.main_loop["FFMA"] + binary.main_loop["FADD"] >= 8
    if input == "mxfp8":
        assert all(".SF." in opcode for opcode in binary.tensor_core_opcodes)


@pytest.mark.parametrize(("name", "sm"), [("fp8_static", 89), ("int8_g32_e4m3", 80)])
def test_input_quantization_clamps_and_moves_vectors(name, sm):
    operands = empty_operands("int4_g32", name, sm, (8, N, K))
    *_, launch = plan_input_quantization(operands.x, parse_input(name), operands.input_scale)
    binary = compile_launch(launch, sm)
    assert any(opcode.startswith("LDG") and "128" in opcode for opcode in binary.opcodes)
    assert any(opcode.startswith("STG") and opcode.endswith(("64", "128")) for opcode in binary.opcodes)
    # A cast that saturates would hide a missing clamp from any test of values.
    top = int(parse_input(name).element.largest)
    assert re.search(rf"FMNMX\.NAN[^;]*, {top},", binary.sass)


def test_the_wgmma_check_fires_on_a_step_that_does_not_wait():
    (launch,) = plan_launches(empty_operands("int5_g64_zp", "none", 90, (4096, N, K)))[1]
    launch.arguments["VARIANT"] = launch.arguments["VARIANT"]._replace(waits_each_step=False)
    binary = compile_launch(launch, 90)
    with pytest.raises(AssertionError):
        assert_no_wgmma_hazard(binary, "")
    if tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", binary.ptx).groups())) < FIRST_PTX_OF_A_MENDED_PTXAS:
        assert binary.wgmma_hazards


@pytest.mark.parametrize(
    ("weight", "input", "sm"),
    [
        ("fp8_channel", "fp8_token", 90),
        pytest.param("fp8_block", "fp8_g128", 100, marks=pytest.mark.slow),
        pytest.param("fp8_tensor", "fp8_static", 120, marks=pytest.mark.slow),
    ],
)
def test_a_dependent_launch_touches_no_memory_before_its_wait(weight, input, sm):
    gemm, _ = launches = plan_launches(empty_operands(weight, input, sm, (1, N, K))._replace(config=DEPENDENT_LAUNCH))[
        1
    ]
    _compiled(launches, sm)
    for launch in launches:
        code = sass.parse(compile_launch(launch, sm).sass)
        (wait,) = (instruction for instruction in code if instruction.opcode == "ACQBULK")
        before = [instruction for instruction in code if instruction.address < wait.address]
        assert not wait.is_predicated and all((each.target or 0) <= wait.address for each in before)
        assert not [str(each) for each in before if re.match(r"(LD|ST)G|(LD|ST)\b|UTMA|PREEXIT", each.opcode)]
        assert any(each.opcode.startswith("CCTL.E.PF2") for each in before) == (launch is gemm)


def _expected_instruction(operands, tiles):
    sm, operand = operands.target.sm, problem_of(operands).operand(tiles.block_k)
    kind = {BF16: "H", FP16: "H", torch.int8: "I", torch.float8_e4m3fn: "Q", torch.uint8: "O"}.get(operand)
    if kind is None:
        return None
    if not has_async_mma(sm):
        return f"{kind}MMA"
    if tiles.num_warps < 4:
        # One warp at a time, these cards have no FP8 instruction, and widen to float16.
        return "IMMA" if kind == "I" else "HMMA"
    return f"{kind}GMMA" if sm == 90 else f"UTC{kind}MMA"


SWEEP = [
    *(("fp8_block", "none", sm, FP16 if sm in (75, 86) else BF16) for sm in (75, 80, 86, 90)),
    *(("fp8_block", "fp8_g128", sm, BF16) for sm in (89, 90, 100, 120)),
    ("fp8_channel", "fp8_token", 103, BF16),
    ("fp8_tensor", "fp8_static", 89, FP16),
    ("fp8_e5m2_channel", "fp8_token", 90, FP16),
    ("fp8_g128", "fp8_g128", 90, BF16),
    *(("int4_g128", "none", sm, BF16) for sm in (80, 100)),
    *(("int4_g32_zp", "none", sm, FP16) for sm in (75, 89, 90)),
    ("int5_g64_zp", "none", 90, BF16),
    ("int4_g64", "fp8_token", 90, BF16),
    ("int4_g128", "int4_token", 87, BF16),
    *(("int8_channel", "int8_token", sm, FP16) for sm in (75, 86, 90)),
    ("int8_g128_zp", "int8_token", 80, BF16),
    ("int7_g16_zp", "none", 86, BF16),
    ("fp6_e3m2_g32_ue8m0", "fp8_token", 100, BF16),
    ("nvfp4", "none", 121, BF16),
    *(("mxfp8", "mxfp8", sm, BF16) for sm in (100, 120)),
    *(("mxfp4", "mxfp4", sm, BF16) for sm in (110, 120)),
    *(("nvfp4", "nvfp4", sm, BF16) for sm in (100, 121)),
    ("fp8_block", "none", 80, torch.float32),
]


def _sweep(*sample):
    """Return `SWEEP`, of which CI runs the cases whose weight, input and SM are named."""
    assert set(sample) <= {case[:3] for case in SWEEP}
    return [
        pytest.param(*case, marks=pytest.mark.slow if case[:3] in sample else pytest.mark.exhaustive) for case in SWEEP
    ]


# SM90's are for the `wgmma` check, with the weight decoded from planes and from nibbles.
@pytest.mark.parametrize(
    ("weight", "input", "sm", "dtype"),
    _sweep(("int5_g64_zp", "none", 90), ("int4_g32_zp", "none", 90), ("int4_g128", "none", 80)),
    ids=str,
)
def test_every_tiling(weight, input, sm, dtype):
    operands = empty_operands(weight, input, sm, (16, N, K), dtype)
    for tiles in every_tiling(problem_of(operands)):
        binary = _compiled_gemm(operands._replace(config=(*tiles, 2 if tiles.block_m == 16 else 1)))
        assert _instruction(binary) == _expected_instruction(operands, tiles), tiles
        _assert_loads_vectors(binary)


@pytest.mark.parametrize("shape", [(1, 1, 1), (4096, 4097, 4095), (4096, 4104, 4128)], ids=str)
@pytest.mark.parametrize(
    ("weight", "input", "sm"),
    [
        pytest.param("int5_g32_zp", "none", 90, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("fp8_block", "fp8_g128", 90),
                ("int4_g32_zp", "none", 86),
                ("nvfp4", "nvfp4", 120),
                ("mxfp8", "mxfp8", 100),
            ]
        ),
    ],
)
def test_ragged_shapes_compile_and_fit(weight, input, sm, shape):
    _assert_fit(plan_launches(empty_operands(weight, input, sm, shape))[1], sm)


@pytest.mark.parametrize(
    ("weight", "input", "sm", "tokens", "instruction"),
    [
        ("fp8_block", "fp8_g128", 90, 1, "QGMMA"),
        ("fp8_block", "fp8_g128", 90, 4096, "QGMMA"),
        ("int4_g32_zp", "none", 80, 1, "HMMA"),
    ],
)
def test_the_main_grouped_kernels(weight, input, sm, tokens, instruction):
    binary = _compiled_grouped_gemm(_experts(weight, input, sm, tokens))
    assert _instruction(binary) == instruction
    _assert_loads_vectors(binary)
    assert any(opcode.startswith("UTMALDG") for opcode in binary.opcodes) == (tokens == 4096)
    assert not any(opcode.startswith(("ATOM", "RED.", "REDG")) for opcode in binary.opcodes)


@pytest.mark.parametrize(
    ("weight", "tokens"),
    [
        ("int5_g64_zp", 4096),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("int3_g64_zp", 1), ("fp6_e3m2_g64", 32)]),
    ],
)
def test_odd_widths_dense_and_grouped(weight, tokens):
    dense = _compiled_gemm(empty_operands(weight, "none", 90, (tokens, N, K)))
    grouped = _compiled_grouped_gemm(_experts(weight, "none", 90, tokens))
    assert _instruction(dense) == ("HGMMA" if tokens > 16 else "HMMA")
    assert _instruction(grouped) == ("HGMMA" if tokens == 4096 else "HMMA")


def _check_grouped_tilings(operands, tilings):
    for tiles in tilings:
        binary = _compiled_grouped_gemm(operands._replace(config=(*tiles, 2 if tiles.block_m == 16 else 1)))
        assert _instruction(binary) == _expected_instruction(operands, tiles), tiles
        _assert_loads_vectors(binary)


@pytest.mark.parametrize(
    ("weight", "input", "sm", "dtype"), _sweep(("int4_g32_zp", "none", 90), ("nvfp4", "nvfp4", 100)), ids=str
)
def test_the_shortest_and_the_tallest_grouped_tile(weight, input, sm, dtype):
    """The first searches the ids itself. The second reads them sorted, and needs the most registers."""
    operands = _experts(weight, input, sm, 1, dtype)
    tilings = grouped_tiles.every_tiling(problem_of(operands))
    _check_grouped_tilings(operands, [tilings[0], max(tilings, key=lambda tiles: tiles.block_m)])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("weight", "input", "sm"), [("fp8_block", "fp8_g128", 90), ("int4_g32_zp", "none", 90), ("int4_g128", "none", 80)]
)
def test_every_grouped_tiling(weight, input, sm):
    operands = _experts(weight, input, sm, 64)
    _check_grouped_tilings(operands, grouped_tiles.every_tiling(problem_of(operands)))


@pytest.mark.parametrize(
    ("sm", "tokens", "instruction"),
    [
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(80, 1, "HMMA"), (90, 4096, "HGMMA")]),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [(75, 4096, None), (86, 4096, "HMMA"), (90, 1, "HGMMA"), (100, 4096, "UTCHMMA")]
        ),
    ],
)
def test_experts_that_are_not_quantized(sm, tokens, instruction):
    x, _, *rest = _experts("fp8_tensor", "none", sm, tokens, FP16 if sm == 75 else BF16)[:6]
    binary = _compiled(plan_plain_experts(x, x.new_empty(128, 1536, 2048), *rest, False, sm).launches, sm)
    assert _instruction(binary) == instruction
    _assert_loads_vectors(binary)


@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 1, 1), (4096, 1537, 2047)])
@pytest.mark.parametrize(
    ("weight", "input", "sm"),
    [
        pytest.param("fp8_block", "fp8_g128", 90, marks=pytest.mark.slow),
        pytest.param("nvfp4", "nvfp4", 120, marks=pytest.mark.exhaustive),
    ],
)
def test_ragged_experts_compile_and_fit(weight, input, sm, tokens, rows, cols):
    _assert_fit(plan_grouped(_experts(weight, input, sm, tokens, BF16, rows, cols)).launches, sm)
