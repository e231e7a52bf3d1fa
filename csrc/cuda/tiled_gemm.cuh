// The GEMM for larger batches: a block takes 128 rows by 32, 64 or 128 tokens through a shared-memory pipeline.
//
// A warp takes 32 rows. It decodes them once a step and keeps them in registers while its tokens pass.
// Every tile size adds a sum's terms in the same order, so a token's result does not depend on the choice.
#pragma once

#include "stage.cuh"

namespace mixedq {

constexpr int kMinStages = 2, kMaxStages = 4;

template <class Math, int kTokens>
struct TiledGemm {
  static constexpr int kRowTiles = 2, kWarpRows = kRowTiles * kMmaRows, kRowWarps = kTileRows / kWarpRows;
  static constexpr int kWarpTokens = kTokens == 128 ? 64 : 32, kTokenTiles = kWarpTokens / kMmaTokens;
  static constexpr int kThreads = kRowWarps * (kTokens / kWarpTokens) * kWarpLanes;
  // Blocks go down a band of this many token tiles before moving along N, so those that run together share L2.
  static constexpr int kBandTiles = 8;
  static_assert(kTokens % kWarpTokens == 0 && 2 * kRowTiles == kRunRows, "a lane's rows are one run of the output");

  using Step = Stage<Math, kTokens>;
  using Copy = StageCopy<Math, kTokens, kThreads>;

  const int warp = threadIdx.x / kWarpLanes, quad = threadIdx.x % kWarpLanes / kQuadLanes;
  // Within the tile: the first of the lane's rows, the warp's first token, and the first that the lane sums for.
  const int lane_row = warp % kRowWarps * kWarpRows + quad * kRunRows;
  const int warp_token = warp / kRowWarps * kWarpTokens;
  const int lane_token = warp_token + threadIdx.x % kQuadLanes * 2;
  float sums[kTokenTiles][kRowTiles][4] = {};

  __device__ __forceinline__ void multiply(const Step& stage) {
    WeightFragment<Math> fragments[kRowTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      fragments[i].fill(Step::Codes::read(stage.codes, lane_row, 2 * i),
                        Step::Codes::read(stage.codes, lane_row, 2 * i + 1));
      if constexpr (kIsFp8<Math> && kHasFp8Mma) fragments[i].gather_once();
    }
    const float4 row_scales = *reinterpret_cast<const float4*>(&stage.row_scales[lane_row]);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const Share<Math> tokens = Step::Tokens::read(stage.tokens, warp_token + quad, tile * kMmaTokens);
      float2 token_scales = {};
      if constexpr (kIsFp8<Math>) {
        token_scales = *reinterpret_cast<const float2*>(&stage.token_scales[lane_token + tile * kMmaTokens]);
      }
      fragments[0].accumulate(sums[tile][0], tokens, {row_scales.x, row_scales.y}, token_scales);
      fragments[1].accumulate(sums[tile][1], tokens, {row_scales.z, row_scales.w}, token_scales);
    }
  }

  // The number of stages is not a template argument, because SM80's code also runs on SM86, which has less room.
  static __device__ __forceinline__ void wait_for_oldest(int stages) {
    static_assert(kMinStages == 2 && kMaxStages == 4);
    if (stages == 2) wait_for_copies<0>();
    if (stages == 3) wait_for_copies<1>();
    if (stages == 4) wait_for_copies<2>();
  }

  __device__ __forceinline__ void run_pipeline(const Copy& copy, StepRange steps, int stages) {
    Step* ring = reinterpret_cast<Step*>(shared_memory());
    // Groups are committed even when empty, so that the count of pending ones holds to the end.
#pragma unroll 1
    for (int ahead = 0; ahead < stages - 1; ++ahead) {
      if (steps.first + ahead < steps.end) copy.start(ring[ahead], steps.first + ahead);
      commit_copies();
    }
    int oldest = 0, spare = stages - 1;
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      wait_for_oldest(stages);
      __syncthreads();  // Everyone's copies have landed, and no one still reads the spare stage.
      if (step + stages - 1 < steps.end) copy.start(ring[spare], step + stages - 1);
      commit_copies();
      multiply(ring[oldest]);
      spare = oldest;
      oldest = oldest + 1 == stages ? 0 : oldest + 1;
    }
  }

  // SM75 has room for one stage. The next one waits in registers.
  __device__ __forceinline__ void run_through_registers(Copy& copy, StepRange steps) {
    Step& stage = *reinterpret_cast<Step*>(shared_memory());
    if (steps.first < steps.end) copy.fetch(steps.first);
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      copy.put(stage);
      __syncthreads();  // The stage is whole.
      if (step + 1 < steps.end) copy.fetch(step + 1);
      multiply(stage);
      __syncthreads();  // The stage is free.
    }
  }

  __device__ __forceinline__ void run(const Problem& p) {
    const int band_blocks = kBandTiles * ceil_div(p.n, kTileRows);
    const int band_start = blockIdx.x / band_blocks * kBandTiles, place = blockIdx.x % band_blocks;
    const int band_tiles = min(kBandTiles, ceil_div(p.x.m, kTokens) - band_start);
    const int first_token = (band_start + place % band_tiles) * kTokens, first_row = place / band_tiles * kTileRows;

    Copy copy(p, first_token, first_row);
    if constexpr (kSm >= kFirstAsyncCopySm) {
      run_pipeline(copy, StepRange(p), p.depth);
    } else {
      run_through_registers(copy, StepRange(p));
    }

    // Eight quads write 64 consecutive bytes of a token, so the output needs no pass through shared memory.
    const OutputRun output(p, first_row + lane_row);
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const float(&tile)[kRowTiles][4] = sums[i / 2];
      const float4 run = {tile[0][i % 2], tile[0][2 + i % 2], tile[1][i % 2], tile[1][2 + i % 2]};
      output.store(first_token + lane_token + i / 2 * kMmaTokens + i % 2, run * Math::kGain);
    }
  }
};

template <class Math, int kTokens>
__global__ void __launch_bounds__(TiledGemm<Math, kTokens>::kThreads) tiled_gemm(const Problem p) {
  // The largest tile's sums leave no registers for a waiting stage.
  if constexpr (kSm >= Math::kFirstSm && (kTokens < 128 || kSm >= kFirstAsyncCopySm)) {
    TiledGemm<Math, kTokens>().run(p);
  } else {
    __trap();
  }
}

}  // namespace mixedq
