// The small-batch GEMM, which is bound by reading the weight once.
//
// A block takes only 16 or 32 rows, so that a small N still fills the GPU, and its warps take turns along K.
// Codes go from global memory straight to registers, one step ahead of their use. The main loop has no barrier.
#pragma once

#include "output.cuh"
#include "quantize.cuh"
#include "step.cuh"

namespace mixedq {

// `Source` is the input in memory. Where it is 16-bit and `Math` is FP8, each warp quantizes what it reads.
template <class Source, class Math, int kTokens>
struct StreamingGemm {
  // Every block reads the whole input, so more tokens take more rows: the input's traffic stays below the weight's.
  static constexpr int kTiles = kTokens / kMmaTokens;
  static constexpr int kRows = kTiles * kMmaRows, kLaneRows = 2 * kTiles;
  static constexpr int kMaxWarps = 16 / kTiles, kMinWarps = kTokens * kRows / kRunRows / kWarpLanes;
  static constexpr bool kQuantizes = kIsFp8<Math> && !kIsFp8<Source>;
  static constexpr int kStepBytes = kStepCols * Source::kBytes;
  static constexpr int kMaxThreads = kMaxWarps * kWarpLanes;
  static constexpr int kWarpSharedBytes = (kTokens * kRows + kTokens) * sizeof(float);
  static_assert(kTokens == 8 || kTokens == 16);

  struct WeightStep {
    Share<Fp8> codes[kLaneRows];
    float scales[kLaneRows];
  };

  const Problem& p;
  // The shuffle tells the compiler that a warp's lanes leave the main loop together.
  const int warp = __shfl_sync(kWholeWarp, int(threadIdx.x / kWarpLanes), 0), warps = blockDim.x / kWarpLanes;
  const StepRange steps{p};
  const int quad = threadIdx.x % kWarpLanes / kQuadLanes, quad_lane = threadIdx.x % kQuadLanes;
  // Neighbouring blocks share rows, so a batch of several tiles finds them in L2.
  const int first_token = blockIdx.x % ceil_div(p.x.m, kTokens) * kTokens;
  const int first_row = blockIdx.x / ceil_div(p.x.m, kTokens) * kRows;

  // These walk along K, at the lane's first column of a step.
  // Past the last row or token they repeat it, which costs no traffic.
  const uint8_t* row_codes[kLaneRows];
  const uint8_t* token_values[kTiles];
  ScaleRun row_scales[kLaneRows], token_scales[kTiles];

  __device__ __forceinline__ explicit StreamingGemm(const Problem& problem) : p(problem) {
    const int step = steps.first + warp, col = step * kStepCols + quad_lane * kPieceCols;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = first_row + quad * kLaneRows + i;
      row_codes[i] = p.codes + int64_t{min(row, p.n - 1)} * p.x.k + col;
      row_scales[i] = scales_of_row(p, row);
      row_scales[i].skip(step);
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int token = first_token + i * kMmaTokens + quad;
      token_values[i] = p.x.values + min(token, p.x.m - 1) * p.x.row_bytes + col * Source::kBytes;
      token_scales[i] = scales_of_token(p.x, token);
      token_scales[i].skip(step);
    }
  }

  __device__ __forceinline__ bool is_inside(int step, int piece) const {
    return step * kStepCols + chunk_of_share<Fp8>(quad_lane, piece) * kPieceCols < p.x.k;
  }

  __device__ __forceinline__ WeightStep next_weights(int step) {
    const bool is_wanted = step < steps.end;
    WeightStep weights;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (int piece = 0; piece < kLanePieces; ++piece) {
        const uint8_t* source = row_codes[i] + chunk_of_share<Fp8>(0, piece) * kChunkBytes;
        weights.codes[i].set_chunk(piece, is_wanted && is_inside(step, piece) ? load_once(source) : uint4{});
      }
      weights.scales[i] = is_wanted ? __ldg(row_scales[i].first) : 0.0f;
      row_codes[i] += warps * kStepCols;
      row_scales[i].skip(warps);
    }
    return weights;
  }

  __device__ __forceinline__ Share<Source> load_tokens(const uint8_t* source, int step) const {
    Share<Source> values;
#pragma unroll
    for (int i = 0; i < kLanePieces * Source::kBytes; ++i) {
      const int offset = chunk_of_share<Source>(0, i) * kChunkBytes;
      values.set_chunk(i, load_chunk(source + offset, is_inside(step, i / Source::kBytes)));
    }
    return values;
  }

  // A per-token scale needs all of K before the first product. The first weights are on their way meanwhile.
  __device__ __forceinline__ void find_token_scales(float (&scales)[kTiles]) const {
    float* warp_largest = reinterpret_cast<float*>(shared_memory()) + warps * kTokens * kRows;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float largest = 0.0f;
#pragma unroll 2
      for (int step = warp; step < ceil_div(p.x.k, kStepCols); step += warps) {
        const uint8_t* source = token_values[tile] + (step - steps.first - warp) * kStepBytes;
        largest = fmaxf(largest, largest_magnitude<Source>(load_tokens(source, step)));
      }
      largest = largest_of_lanes<kQuadLanes>(largest);
      if (quad_lane == 0) warp_largest[warp * kTokens + tile * kMmaTokens + quad] = largest;
    }
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float largest = 0.0f;
#pragma unroll 1
      for (int other = quad_lane; other < warps; other += kQuadLanes) {
        largest = fmaxf(largest, warp_largest[other * kTokens + tile * kMmaTokens + quad]);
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

  // Adds the warps' sums in a fixed order.
  __device__ __forceinline__ void store(const float (&sums)[kTiles][kTiles][4]) const {
    float* warp_sums = reinterpret_cast<float*>(shared_memory());
#pragma unroll
    for (int token = 0; token < 2 * kTiles; ++token) {
      const int line = warp * kTokens + token / 2 * kMmaTokens + 2 * quad_lane + token % 2;
#pragma unroll
      for (int rows = 0; rows < kTiles; ++rows) {
        const float(&tile)[4] = sums[rows][token / 2];
        float* target = warp_sums + line * kRows + quad * kLaneRows + 2 * rows;
        *reinterpret_cast<float2*>(target) = {tile[token % 2], tile[2 + token % 2]};
      }
    }
    __syncthreads();
    constexpr int kRuns = kTokens * kRows / kRunRows;
    const int run = threadIdx.x;
    if (run >= kRuns) return;
    const OutputRun output(p, first_row + run * kRunRows % kRows);
    const float4* runs = reinterpret_cast<const float4*>(warp_sums);
    float4 total = {};
#pragma unroll 4
    for (int other = 0; other < warps; ++other) total = total + runs[other * kRuns + run];
    output.store(first_token + run * kRunRows / kRows, total * Math::kGain);
  }

  __device__ __forceinline__ void run() {
    WeightStep weights = next_weights(steps.first + warp);
    float own_scales[kTiles] = {};
    if constexpr (kQuantizes) {
      if (p.x.scaling == kPerToken) find_token_scales(own_scales);
      if (p.x.scaling == kStatic) own_scales[0] = own_scales[kTiles - 1] = *p.x.scales;
    }

    float sums[kTiles][kTiles][4] = {};
#pragma unroll 1
    for (int step = steps.first + warp; step < steps.end; step += warps) {
      Share<Source> values[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        values[tile] = load_tokens(token_values[tile], step);
        if constexpr (kIsFp8<Source>) own_scales[tile] = __ldg(token_scales[tile].first);
        token_values[tile] += warps * kStepBytes;
        token_scales[tile].skip(warps);
      }
      const WeightStep next = next_weights(step + warps);

      Share<Math> tokens[kTiles];
      float2 scales[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        tokens[tile] = operand_from(values[tile], own_scales[tile]);
        scales[tile] = scales_of_sums(own_scales[tile]);
      }
#pragma unroll
      for (int rows = 0; rows < kTiles; ++rows) {
        WeightFragment<Math> fragment;
        fragment.fill(weights.codes[2 * rows], weights.codes[2 * rows + 1]);
        const float2 pair = {weights.scales[2 * rows], weights.scales[2 * rows + 1]};
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          fragment.accumulate(sums[rows][tile], tokens[tile], pair, scales[tile]);
        }
      }
      weights = next;
    }
    store(sums);
  }
};

// Asking for one block an SM stops ptxas from spilling, or delaying loads, to fit more.
template <class Source, class Math, int kTokens>
__global__ void __launch_bounds__(StreamingGemm<Source, Math, kTokens>::kMaxThreads, 1)
    streaming_gemm(const Problem p) {
  if constexpr (kSm >= Math::kFirstSm) {
    StreamingGemm<Source, Math, kTokens>(p).run();
  } else {
    __trap();
  }
}

}  // namespace mixedq
