"""The search for writes to a running `wgmma`'s registers, on listings small enough to follow."""

import pytest

from vllm_mixedq.kernels.triton import sass

# It reads R40 to R43, and sums in R24 to R27.
MMA = "HGMMA.64x8x16.F32.BF16 R24, R40, gdesc[UR8], R24, gsb0"
OTHER_MMA = "HGMMA.64x8x16.F32.BF16 R24, gdesc[UR8], R24, gsb0"
WAIT_FOR_ALL, LEAVE_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE = "MOV R43, RZ"


@pytest.mark.parametrize(
    ("lines", "hazards"),
    [
        ([MMA, WAIT_FOR_ALL, WRITE], []),
        ([MMA, WRITE, WAIT_FOR_ALL], [1]),
        ([MMA, LEAVE_ONE, WRITE], [2]),
        ([MMA, OTHER_MMA, LEAVE_ONE, WRITE], []),
        ([MMA.removesuffix(", gsb0"), OTHER_MMA, LEAVE_ONE, WRITE], [3]),
        ([WRITE, MMA, LEAVE_ONE, "@P0 BRA 0x0", WAIT_FOR_ALL], [0]),
        ([WRITE, MMA, WAIT_FOR_ALL, "@P0 BRA 0x0"], []),
        ([MMA, "@P0 BRA 0x30", WAIT_FOR_ALL, WRITE], [3]),
        ([MMA, "BRA 0x30", WRITE, WAIT_FOR_ALL], []),
        ([MMA, f"@P0 {WAIT_FOR_ALL}", WRITE], [2]),
        ([MMA, "FMUL R27, R2, R3", "FMUL R28, R2, R3"], [1]),
        ([MMA, "LDS.64 R36, [R2]", "LDS.128 R37, [R2]", "SHFL.IDX PT, R41, R2, RZ, 0x1f"], [2, 3]),
        ([MMA, "STS [R40], R41", "ISETP.GE.AND P0, PT, R40, R41, PT", "MOV R44, R40"], []),
    ],
)
def test_hazards_are_found_on_every_path(lines, hazards):
    code = sass.parse("\n".join(f"/*{16 * number:04x}*/  {line} ;" for number, line in enumerate(lines)))
    assert [instruction.address // 16 for instruction in sass.wgmma_hazards(code)] == hazards
