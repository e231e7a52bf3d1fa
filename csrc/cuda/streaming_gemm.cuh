// The small-batch GEMM, which is bound by reading the weight once.
//
// A warp takes only 16 or 32 rows, so that a small N still fills the GPU, and a block's warps take turns along K.
// Where N is large or K short, they lie side by side instead, and share the input in L1. The main loop has no barrier.
#pragma once

#include "output.cuh"
#include "quantize.cuh"

namespace mixedq {

// `Source` is the input in memory. Where it is 16-bit and `Math` is FP8, each warp quantizes what it reads.
template <class Parts, class Source, class Math, int kTokens>
struct StreamingGemm {
  static constexpr int kTiles = kTokens / kMmaTokens;
  static constexpr int kRows = Parts::streamed_rows(kTokens), kRowTiles = kRows / kMmaRows, kLaneRows = 2 * kRowTiles;
  static constexpr int kMaxWarps = Parts::max_streaming_warps(kTokens), kMaxThreads = kMaxWarps * kWarpLanes;
  static constexpr bool kQuantizes = kIsFp8<Math> && !kIsFp8<Source>;
  // A warp's shared memory ends up holding its sums, and after them its tokens' largest values.
  static constexpr int kSums = kTokens * kRows, kMinWarpBytes = (kSums + kTokens) * sizeof(float);
  static_assert(kTokens == 8 || kTokens == 16);
  using Pieces = typename Parts::Pieces;

  const Problem& p;
  const Work& work;
  // The shuffle tells the compiler that a warp's lanes leave the main loop together.
  const int warp = __shfl_sync(kWholeWarp, int(threadIdx.x / kWarpLanes), 0);
  const int turns = p.depth / p.row_warps;
  const int quad = threadIdx.x % kWarpLanes / kQuadLanes, quad_lane = threadIdx.x % kQuadLanes;

  const uint8_t* token_pieces[kTiles][kLanePieces];
  int cols_left[kLanePieces];
  ScaleRun token_scales[kTiles];
  float sums[kRowTiles][kTiles][4] = {};

  __device__ __forceinline__ explicit StreamingGemm(const Work& block_work) : p(block_work.p), work(block_work) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = work.input_line_or_first(tile * kMmaTokens + quad);
      token_scales[tile] = scales_of_token(p.x, token);
#pragma unroll
      for (int piece = 0; piece < kLanePieces; ++piece) {
        const int col = Pieces::piece(quad_lane, piece) * kPieceCols;
        token_pieces[tile][piece] = kept(p.x.values + token * p.x.row_bytes + col * Source::kBytes);
        cols_left[piece] = kept(p.x.k - col);
      }
    }
  }

  // Neighbouring blocks share rows, so a batch of several tiles finds them in L2.
  static __device__ __forceinline__ Work find_work(const Problem& p, uint32_t block) {
    return Work(p, block % p.tiles, block / p.tiles, kRows * p.row_warps);
  }

  __device__ __forceinline__ float* floats_of_warp(int index) const {
    return reinterpret_cast<float*>(shared_memory() + index * p.warp_bytes);
  }

  __device__ __forceinline__ Share<Source> load_tokens(int tile, int step) const {
    Share<Source> values;
#pragma unroll
    for (int i = 0; i < kLanePieces * Source::kBytes; ++i) {
      const int piece = i / Source::kBytes;
      const uint8_t* source = token_pieces[tile][piece] + uint64_t{uint32_t(step)} * (kStepCols * Source::kBytes);
      values.set_chunk(i, load_chunk(source + i % Source::kBytes * kChunkBytes, step * kStepCols < cols_left[piece]));
    }
    return values;
  }

  // A per-token scale needs all of K before the first product. The first weights are on their way meanwhile.
  __device__ __forceinline__ void find_token_scales(float (&scales)[kTiles]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float largest = 0.0f;
#pragma unroll 2
      for (int step = warp; step < ceil_div(p.x.k, kStepCols); step += p.depth) {
        largest = fmaxf(largest, largest_magnitude<Source>(load_tokens(tile, step)));
      }
      largest = largest_of_lanes<kQuadLanes>(largest);
      if (quad_lane == 0) floats_of_warp(warp)[kSums + tile * kMmaTokens + quad] = largest;
    }
    __syncthreads();  // Every warp has its share's largest values.
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float largest = 0.0f;
#pragma unroll 1
      for (int other = quad_lane; other < p.depth; other += kQuadLanes) {
        largest = fmaxf(largest, floats_of_warp(other)[kSums + tile * kMmaTokens + quad]);
      }
      scales[tile] = scale_for(largest_of_lanes<kQuadLanes>(largest));
    }
  }

  // Returns the MMA's operand, and updates `scale` if it changes along K. A quad holds exactly one group.
  __device__ __forceinline__ Share<Math> operand_from(const Share<Source>& values, float& scale) const {
    if constexpr (kQuantizes) {
      if (p.x.scaling == kPerGroup) scale = scale_for(largest_of_lanes<kQuadLanes>(largest_magnitude<Source>(values)));
      return encode<Source>(values, scale);
    } else {
      return values;
    }
  }

  // A lane reads one token, but sums for two others.
  __device__ __forceinline__ float2 scales_of_sums(float own) const {
    if constexpr (!kIsFp8<Math>) return {};
    const int holder = 2 * quad_lane * kQuadLanes;
    return {__shfl_sync(kWholeWarp, own, holder), __shfl_sync(kWholeWarp, own, holder + kQuadLanes)};
  }

  template <class Weights>
  __device__ __forceinline__ void accumulate(Steps steps, int first_row) {
    uint8_t* shared = reinterpret_cast<uint8_t*>(floats_of_warp(warp));
    typename Weights::template Stream<kLaneRows> stream(work, first_row, steps, shared);
    wait_for_previous_kernel();  // The first weights are already on their way.
    float own_scales[kTiles] = {};
    if constexpr (kQuantizes) {
      if (p.x.scaling == kPerToken) find_token_scales(own_scales);
      if (p.x.scaling == kStatic) own_scales[0] = own_scales[kTiles - 1] = *p.x.scales;
    }

#pragma unroll 1
    for (int step = steps.first; step < steps.end; step += steps.stride) {
      Share<Source> values[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        values[tile] = load_tokens(tile, step);
        if constexpr (kIsFp8<Source>) own_scales[tile] = __ldca(token_scales[tile].at(step));
      }
      const auto weights = stream.take(step);

      Share<Math> tokens[kTiles];
      float2 scales[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        tokens[tile] = operand_from(values[tile], own_scales[tile]);
        scales[tile] = scales_of_sums(own_scales[tile]);
      }
#pragma unroll
      for (int rows = 0; rows < kRowTiles; ++rows) {
        const auto fragment = weights.template fragment<false>(rows);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) fragment.accumulate(sums[rows][tile], tokens[tile], scales[tile]);
      }
    }
  }

  // Adds the warps' sums in a fixed order.
  __device__ __forceinline__ void store(const Work& work, float gain) const {
    __syncwarp();  // No lane still reads weights where the sums go.
#pragma unroll
    for (int token = 0; token < 2 * kTiles; ++token) {
      float* line =
          floats_of_warp(threadIdx.x / kWarpLanes) + (token / 2 * kMmaTokens + 2 * quad_lane + token % 2) * kRows;
#pragma unroll
      for (int rows = 0; rows < kRowTiles; ++rows) {
        const float(&tile)[4] = sums[rows][token / 2];
        *reinterpret_cast<float2*>(line + quad * kLaneRows + 2 * rows) = {tile[token % 2], tile[2 + token % 2]};
      }
    }
    __syncthreads();  // Every warp has its sums.
    constexpr int kRuns = kSums / kRunRows;
#pragma unroll 1
    for (int index = threadIdx.x; index < p.row_warps * kRuns; index += blockDim.x) {
      const int row_warp = index / kRuns, run = index % kRuns;
      const int line = work.output_line(run * kRunRows / kRows);
      if (line < 0) continue;
      const int row = work.first_row + row_warp * kRows + run * kRunRows % kRows;
      const OutputRun output(work, row);
      const float4 factors = factors_of<Parts>(work, row, gain);
      float4 total = {};
#pragma unroll 4
      for (int turn = 0; turn < turns; ++turn) {
        total = total + reinterpret_cast<const float4*>(floats_of_warp(row_warp * turns + turn))[run];
      }
      output.store(line, total * factors);
    }
  }

  __device__ __forceinline__ void run() {
    const Steps of_block = steps_of_block(p), steps = {of_block.first + warp % turns, of_block.end, turns};
    const int first_row = work.first_row + warp / turns * kRows;
    const float gain = Parts::template with_weights<Math>(work.part(), [&](auto tag) {
      using Weights = typename decltype(tag)::Type;
      accumulate<Weights>(steps, first_row);
      return Weights::gain();
    });
    if (p.is_early) let_next_kernel_start();
    // Finding the work again frees the registers that would hold it through the main loop.
    store(find_work(p, kept(blockIdx.x)), gain);
  }
};

// Asking for one block an SM stops ptxas from spilling, or delaying loads, to fit more.
template <class Parts, class Source, class Math, int kTokens>
__global__ void __launch_bounds__(StreamingGemm<Parts, Source, Math, kTokens>::kMaxThreads, 1)
    streaming_gemm(const __grid_constant__ Problem p) {
  if constexpr (kSm >= Math::kFirstSm) {
    using Gemm = StreamingGemm<Parts, Source, Math, kTokens>;
    const Work work = Gemm::find_work(p, blockIdx.x);
    if (work.exists()) Gemm(work).run();
  } else {
    __trap();
  }
}

}  // namespace mixedq
