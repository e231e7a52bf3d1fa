// The GEMM for larger batches: a block takes 128 rows by 32, 64 or 128 tokens through a shared-memory pipeline.
//
// A warp takes 32 rows. It decodes them once a step and keeps them in registers while its tokens pass.
// Every tile size adds a sum's terms in the same order, so a token's result does not depend on the choice.
#pragma once

#include "output.cuh"
#include "panel.cuh"

namespace mixedq {

constexpr int kMinStages = 2, kMaxStages = 4;

// Blocks go down a band of token tiles before moving along N, so those that run together share L2.
__device__ __forceinline__ Work find_tile(const Problem& p) {
  constexpr int kBandTiles = 8;
  const int band_blocks = kBandTiles * p.row_blocks;
  const int band_start = blockIdx.x / band_blocks * kBandTiles, place = blockIdx.x % band_blocks;
  const int band_tiles = min(kBandTiles, p.tiles - band_start);
  return Work(p, band_start + place % band_tiles, place / band_tiles, kTileRows);
}

// With `kGathers`, its tokens can be any rows of the input, as an expert's are.
template <class Parts, class Math, int kTokens, bool kGathers>
struct TiledGemm {
  static constexpr int kRowTiles = 2, kWarpRows = kRowTiles * kMmaRows, kRowWarps = kTileRows / kWarpRows;
  static constexpr int kWarpTokens = Parts::warp_tokens(kTokens), kTokenTiles = kWarpTokens / kMmaTokens;
  static constexpr int kThreads = kRowWarps * (kTokens / kWarpTokens) * kWarpLanes;
  static_assert(kTokens % kWarpTokens == 0 && 2 * kRowTiles == kRunRows, "a lane's rows are one run of the output");
  static_assert(kThreads >= kTokens, "a thread copies at most one token's scale");

  using Tokens = Panel<Math, typename Parts::Pieces, kTokens, 1>;
  static constexpr int kTokenStageBytes = Tokens::kBytes + kTokens * sizeof(float);

  template <class Weights>
  struct Stage {
    typename Weights::Stage weights;
    uint8_t tokens[Tokens::kBytes];
    float token_scales[kTokens];
  };

  const Problem& p;
  const Work& work;
  const Steps steps = steps_of_block(p);
  // The shuffle tells the compiler that this is the same in every lane, which saves registers.
  const int warp = __shfl_sync(kWholeWarp, int(threadIdx.x / kWarpLanes), 0);
  const int quad = threadIdx.x % kWarpLanes / kQuadLanes;
  // Within the tile: the first of the lane's rows, the warp's first token, and the first that the lane sums for.
  const int lane_row = warp % kRowWarps * kWarpRows + quad * kRunRows;
  const int warp_token = kTokens == kWarpTokens ? 0 : warp / kRowWarps * kWarpTokens;
  const int lane_token = warp_token + threadIdx.x % kQuadLanes * 2;
  PanelCopy<Tokens, kThreads, kGathers> token_copy;
  ScaleRun token_scales = {};
  float sums[kTokenTiles][kRowTiles][4] = {};

  __device__ __forceinline__ explicit TiledGemm(const Work& block_work)
      : p(block_work.p),
        work(block_work),
        token_copy(p.x.values, p.x.row_bytes, p.x.k, [&](int slot) { return block_work.input_line(slot); }) {
    if constexpr (kIsFp8<Math>) token_scales = scales_of_token(p.x, work.input_line_or_first(threadIdx.x % kTokens));
  }

  template <class Tile, class Stage>
  __device__ __forceinline__ void multiply(const Tile& tile_weights, const Stage& stage) {
    const auto weights = tile_weights.read(stage.weights, lane_row);
    const auto upper = weights.template fragment<true>(0), lower = weights.template fragment<true>(1);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const Share<Math> tokens = Tokens::read(stage.tokens, warp_token + quad, tile * kMmaTokens);
      float2 scales = {};
      if constexpr (kIsFp8<Math>) {
        scales = *reinterpret_cast<const float2*>(&stage.token_scales[lane_token + tile * kMmaTokens]);
      }
      upper.accumulate(sums[tile][0], tokens, scales);
      lower.accumulate(sums[tile][1], tokens, scales);
    }
  }

  template <class Tile, class Stage>
  __device__ __forceinline__ void start(const Tile& tile, Stage& stage, int step) const {
    if (step < steps.end) {
      tile.start(stage.weights, step);
      token_copy.start(stage.tokens, step);
      if (kIsFp8<Math> && threadIdx.x < kTokens) {
        copy_async<4>(&stage.token_scales[threadIdx.x], token_scales.at(step), true);
      }
    }
    // Groups are committed even when empty, so that the count of pending ones holds to the end.
    commit_copies();
  }

  // The number of stages is not a template argument, because SM80's code also runs on SM86, which has less room.
  static __device__ __forceinline__ void wait_for_oldest(int stages) {
    static_assert(kMinStages == 2 && kMaxStages == 4);
    if (stages == 2) wait_for_copies<0>();
    if (stages == 3) wait_for_copies<1>();
    if (stages == 4) wait_for_copies<2>();
  }

  template <class Tile, class Stage>
  __device__ __forceinline__ void run_pipeline(const Tile& tile, Stage* ring, int stages) {
    static_assert(sizeof(Stage) % 128 == 0, "every stage starts at the first bank");
#pragma unroll 1
    for (int ahead = 0; ahead < stages - 1; ++ahead) start(tile, ring[ahead], steps.first + ahead);
    int oldest = 0, spare = stages - 1;
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      wait_for_oldest(stages);
      __syncthreads();  // Everyone's copies have landed, and no one still reads the spare stage.
      start(tile, ring[spare], step + stages - 1);
      multiply(tile, ring[oldest]);
      spare = oldest;
      oldest = oldest + 1 == stages ? 0 : oldest + 1;
    }
  }

  // SM75 has room for one stage. The next one waits in registers.
  template <class Tile, class Stage>
  __device__ __forceinline__ void run_through_registers(Tile& tile, Stage& stage) {
    static_assert(!kIsFp8<Math>, "every SM with FP8 has asynchronous copies");
    const auto fetch = [&](int step) {
      if (step < steps.end) tile.fetch(step), token_copy.fetch(step);
    };
    fetch(steps.first);
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      tile.put(stage.weights, step);
      token_copy.put(stage.tokens);
      __syncthreads();  // The stage is whole.
      fetch(step + 1);
      multiply(tile, stage);
      __syncthreads();  // The stage is free.
    }
  }

  __device__ __forceinline__ void run() {
    wait_for_previous_kernel();  // A stage holds weights and tokens together.
    const float gain = Parts::template with_weights<Math>(work.part(), [&](auto tag) {
      using Weights = typename decltype(tag)::Type;
      typename Weights::template Tile<kThreads> tile(work);
      Stage<Weights>* ring = reinterpret_cast<Stage<Weights>*>(shared_memory());
      if constexpr (kSm >= kFirstAsyncCopySm) {
        run_pipeline(tile, ring, p.depth);
      } else {
        run_through_registers(tile, *ring);
      }
      return Weights::gain();
    });
    if (p.is_early) let_next_kernel_start();
    store(gain);
  }

  __device__ __forceinline__ void store(float gain) const {
    // Eight quads write 64 consecutive bytes of a token, so the output needs no pass through shared memory.
    const OutputRun output(work, work.first_row + lane_row);
    const float4 factors = factors_of<Parts>(work, work.first_row + lane_row, gain);
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const float(&tile)[kRowTiles][4] = sums[i / 2];
      const float4 run = {tile[0][i % 2], tile[0][2 + i % 2], tile[1][i % 2], tile[1][2 + i % 2]};
      output.store(work.output_line(lane_token + i / 2 * kMmaTokens + i % 2), run * factors);
    }
  }
};

// With FP8 tensor cores, ptxas would spill to fit a second block that shared memory has no room for. 0 leaves it free.
template <class Parts, class Math, int kTokens, bool kGathers>
__global__ void __launch_bounds__(TiledGemm<Parts, Math, kTokens, kGathers>::kThreads, kIsFp8<Math> && kHasFp8Mma)
    tiled_gemm(const __grid_constant__ Problem p) {
  // The largest tile's sums leave no registers for a waiting stage.
  if constexpr (kSm >= Math::kFirstSm && (kTokens < 128 || kSm >= kFirstAsyncCopySm)) {
    const Work work = find_tile(p);
    if (work.exists()) TiledGemm<Parts, Math, kTokens, kGathers>(work).run();
  } else {
    __trap();
  }
}

}  // namespace mixedq
