// Which weight, and which tokens, a block of a GEMM takes. This is all that dense, grouped and mixed GEMMs differ in.
#pragma once

#include "formats.cuh"

namespace mixedq {

struct Work {
  const Problem& p;
  int tile;
  int expert = 0;  // in the layer
  int stack_index = 0;
  int part_index = -1;
  int first_row = 0;  // in the part

  __device__ __forceinline__ Work(const Problem& problem, int tile_index, int row_block, int block_rows)
      : p(problem), tile(tile_index) {
    if (p.routing.tile_experts) {
      wait_for_previous_kernel();
      expert = __ldca(p.routing.tile_experts + tile);
      if (expert < 0 || expert >= p.routing.experts) return;
    }
    // Each lane asks one part, so that their tables are read at once.
    static_assert(kMaxParts <= kWarpLanes);
    const Part& asked = p.parts[min(int(threadIdx.x % kWarpLanes), p.part_count - 1)];
    const int index = asked.expert_indices ? __ldca(asked.expert_indices + expert) : expert;
    const int row = (row_block - asked.first_block) * block_rows;
    part_index = __ffs(__ballot_sync(kWholeWarp, index >= 0 && 0 <= row && row < asked.n)) - 1;
    if (part_index < 0) return;
    stack_index = __shfl_sync(kWholeWarp, index, part_index);
    first_row = (row_block - part().first_block) * block_rows;
  }

  // False for a spare tile, and for an expert that no part of this launch holds. The whole block agrees.
  __device__ __forceinline__ bool exists() const { return part_index >= 0; }
  __device__ __forceinline__ const Part& part() const { return p.parts[part_index]; }

  // The row of the output that a slot of the tile gives, or -1. The first slot is always taken.
  __device__ __forceinline__ int output_line(int slot) const {
    const int line = tile * p.tile_tokens + slot;
    if (!p.routing.tile_experts) return line < p.x.m ? line : -1;
    if (!p.routing.tile_pairs) return slot == 0 ? tile : -1;
    return __ldca(p.routing.tile_pairs + line);
  }

  __device__ __forceinline__ int input_line(int slot) const {
    const int line = output_line(slot);
    return line < 0 || p.routing.pairs_a_row == 1 ? line : line / p.routing.pairs_a_row;
  }

  // An empty slot repeats the first, which costs no traffic. Its results are never stored.
  __device__ __forceinline__ int input_line_or_first(int slot) const {
    const int line = input_line(slot);
    return line < 0 ? input_line(0) : line;
  }
};

}  // namespace mixedq
