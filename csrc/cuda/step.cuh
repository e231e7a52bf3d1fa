// One warp's work on 128 columns of K, which both GEMM kernels are made of.
//
// The weight is the MMA's 16-row operand and tokens are its 8-column one, so a small batch wastes little.
// A sum does not care about the order of its terms, so each lane takes whole 16-byte chunks of codes, and
// the same columns of the input. That needs no repacked weight and no ldmatrix:
//
//   columns       0    16   32   48   64   80   96   112
//   lane % 4    |  0 |  1 |  2 |  3 |  0 |  1 |  2 |  3 |      lane / 4 picks the token, and the weight's rows
#pragma once

#include "formats.cuh"

namespace mixedq {

constexpr int kMmaRows = 16, kMmaTokens = 8;
constexpr int kQuadLanes = 4;
constexpr int kLanePieces = kStepCols / (kQuadLanes * kPieceCols);
static_assert(kPieceCols == kChunkBytes && kLanePieces == 2);

// A lane's 32 values of one row.
template <class Format>
using Share = Packed<kLanePieces * Format::kBytes>;

// Which 16-byte chunk of a row's step is chunk `index` of a lane's share.
template <class Format>
__host__ __device__ constexpr int chunk_of_share(int quad_lane, int index) {
  return (index / Format::kBytes * kQuadLanes + quad_lane) * Format::kBytes + index % Format::kBytes;
}

// 16 rows by 128 columns of a weight, ready for the tensor cores.
template <class Math>
struct WeightFragment {
  static constexpr int kMmas = 4 * Math::kBytes;
  uint32_t operands[kMmas][4];

  __device__ __forceinline__ void fill(const Share<Fp8>& upper, const Share<Fp8>& lower) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      uint32_t(&a)[4] = operands[i];
      if constexpr (kIsFp8<Math>) {
        a[0] = upper.words[2 * i], a[1] = lower.words[2 * i];
        a[2] = upper.words[2 * i + 1], a[3] = lower.words[2 * i + 1];
      } else {
        a[0] = Math::template decode<0>(upper.words[i]), a[1] = Math::template decode<0>(lower.words[i]);
        a[2] = Math::template decode<1>(upper.words[i]), a[3] = Math::template decode<1>(lower.words[i]);
      }
    }
  }

  // An MMA reads four adjacent registers. ptxas gathers loaded words anew for every use, four moves an MMA,
  // but leaves the results of arithmetic where they are. It cannot know that blockIdx.z is always zero.
  __device__ __forceinline__ void gather_once() {
#pragma unroll
    for (int i = 0; i < 4 * kMmas; ++i) operands[i / 4][i % 4] ^= blockIdx.z;
  }

  // `sums[2 * r + t]` belongs to the lane's upper or lower row `r`, and to token `2 * (lane % 4) + t`.
  // The tensor cores start from zero at each step: their own accumulator is narrower than fp32.
  __device__ __forceinline__ void accumulate(float (&sums)[4], const Share<Math>& tokens, float2 row_scales,
                                             float2 token_scales) const {
    float products[4] = {};
#pragma unroll
    for (int i = 0; i < kMmas; ++i) Math::mma(products, operands[i], tokens.words[2 * i], tokens.words[2 * i + 1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float scale = i / 2 ? row_scales.y : row_scales.x;
      if constexpr (kIsFp8<Math>) scale *= i % 2 ? token_scales.y : token_scales.x;
      sums[i] = fmaf(products[i], scale, sums[i]);
    }
  }
};

// The steps that this block takes when `splits` blocks share K.
struct StepRange {
  int first, end;

  __device__ __forceinline__ explicit StepRange(const Problem& p) {
    const int steps = ceil_div(p.x.k, kStepCols), each = ceil_div(steps, p.splits);
    first = min(int(blockIdx.y) * each, steps);
    end = min(first + each, steps);
  }
};

// One row's or token's scales along K. A scale that covers all of K has a stride of zero.
struct ScaleRun {
  const float* first;
  int stride;

  __device__ __forceinline__ const float* at(int step) const { return first + step * stride; }
  __device__ __forceinline__ void skip(int steps) { first = at(steps); }
};

// Past the last row or token, these give the last one's scales. Such results are never stored.
__device__ __forceinline__ ScaleRun scales_of_row(const Problem& p, int row) {
  return {p.scales + int64_t{min(row, p.n - 1) / p.block_rows} * p.scale_cols, p.scale_cols > 1};
}

__device__ __forceinline__ ScaleRun scales_of_token(const Input& x, int token) {
  const int per_token = x.scaling == kPerGroup ? ceil_div(x.k, kStepCols) : x.scaling == kPerToken;
  return {x.scales + int64_t{min(token, x.m - 1)} * per_token, x.scaling == kPerGroup};
}

}  // namespace mixedq
