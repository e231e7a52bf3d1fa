"""How a weight is cut into slabs for cuBLAS."""

import itertools

import pytest

from vllm_mixedq.kernels.slabs import slabs_of

LIMIT = 128 << 20


@pytest.mark.parametrize("cols", [128, 4096, 28672, 1 << 20, 1 << 27])
def test_slabs_cover_the_rows_and_fit_the_buffer(cols):
    for count in (1, 127, 4096, 28672, 57344, 128256):
        slabs = slabs_of(range(5, 5 + count), 2 * cols, LIMIT)
        heights = [slab.stop - slab.start for slab in slabs]
        assert slabs[0].start == 5 and sum(heights) == count and max(heights) == heights[0]
        assert all(before.stop == after.start for before, after in itertools.pairwise(slabs))
        assert heights[0] * 2 * cols <= max(LIMIT, 2 * cols)
        assert len(slabs) == 1 or heights[0] * 2 * cols > LIMIT / 2.2
