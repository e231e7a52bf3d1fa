// Gathers (token, choice) pairs into tiles that each have one expert.
//
// The atomics make the order differ from run to run. No result does: an MMA treats each of its tokens alike and apart.
#pragma once

#include "formats.cuh"

namespace mixedq {

constexpr int kSortThreads = 1024;

// One block. Its shared memory has a counter for each expert, and one for the tiles that are taken.
__global__ void __launch_bounds__(kSortThreads) sort_pairs(const Sorting s) {
  int* counters = reinterpret_cast<int*>(shared_memory());
  const auto for_each = [](int count, auto body) {
    for (int i = threadIdx.x; i < count; i += kSortThreads) body(i);
  };
  const auto for_each_pair = [&](auto body) {
    for_each(s.pairs, [&](int pair) {
      const int expert = s.expert_ids[pair];
      if (0 <= expert && expert < s.experts) body(pair, atomicAdd(&counters[expert], 1));
    });
  };

  for_each(s.experts + 1, [&](int i) { counters[i] = 0; });
  for_each(s.tiles, [&](int i) { s.tile_experts[i] = -1; });
  for_each(s.tiles * s.tile_tokens, [&](int i) { s.tile_pairs[i] = -1; });
  __syncthreads();  // The counters are zero.
  for_each_pair([](int, int) {});
  __syncthreads();  // The pairs are counted.
  for_each(s.experts, [&](int expert) {
    const int tiles = ceil_div(counters[expert], s.tile_tokens), first = atomicAdd(&counters[s.experts], tiles);
    for (int tile = first; tile < first + tiles; ++tile) s.tile_experts[tile] = expert;
    counters[expert] = first * s.tile_tokens;
  });
  __syncthreads();  // Each counter is now its expert's first slot.
  for_each_pair([&](int pair, int slot) { s.tile_pairs[slot] = pair; });
}

}  // namespace mixedq
