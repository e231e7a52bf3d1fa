// One warp's work on 128 columns of K, which both GEMM kernels are made of.
//
// The weight is the MMA's 16-row operand and tokens are its 8-column one, so a small batch wastes little.
// A sum does not care about the order of its terms, so a lane takes two whole pieces of 16 columns from its rows of
// the weight, and the same pieces of the input. That needs no ldmatrix. lane / 4 picks the token and the rows.
#pragma once

#include "formats.cuh"

namespace mixedq {

constexpr int kMmaRows = 16, kMmaTokens = 8;
constexpr int kQuadLanes = 4;
constexpr int kLanePieces = kStepCols / (kQuadLanes * kPieceCols);
// A lane's rows are neighbours, and so are written together.
constexpr int kRunRows = 4;
static_assert(kPieceCols == kChunkBytes && kLanePieces == 2);

// For FP8 weights, which are not repacked: each load of a quad is 64 consecutive bytes.
//
//   columns       0    16   32   48   64   80   96   112
//   lane % 4    |  0 |  1 |  2 |  3 |  0 |  1 |  2 |  3 |
struct InterleavedPieces {
  static __host__ __device__ constexpr int piece(int quad_lane, int index) { return index * kQuadLanes + quad_lane; }
};

// For weights in lane order: a lane's 32 columns lie in one scale group. Lanes 2 and 3 take their upper piece first,
// so that a quad's loads of the input fall in different banks.
//
//   columns       0    16   32   48   64   80   96   112
//   lane % 4    |  0 |  0 |  1 |  1 |  2 |  2 |  3 |  3 |
struct AdjacentPieces {
  static __host__ __device__ constexpr int piece(int quad_lane, int index) {
    return 2 * quad_lane + (index ^ quad_lane / 2);
  }
};

// A lane's 32 values of one row.
template <class Format>
using Share = Packed<kLanePieces * Format::kBytes>;

// Which 16-byte chunk of a row's step is chunk `index` of a lane's share.
template <class Format, class Pieces>
__host__ __device__ constexpr int chunk_of_share(int quad_lane, int index) {
  return Pieces::piece(quad_lane, index / Format::kBytes) * Format::kBytes + index % Format::kBytes;
}

// 16 rows by 128 columns of a weight, ready for the tensor cores.
template <class Math>
struct Fragment {
  static constexpr int kMmas = 4 * Math::kBytes;
  uint32_t operands[kMmas][4];

  // `sums[2 * r + t]` belongs to the lane's upper or lower row `r`, and to token `2 * (lane % 4) + t`.
  __device__ __forceinline__ void accumulate(float (&sums)[4], const Share<Math>& tokens, float2 = {}) const {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) Math::mma(sums, operands[i], tokens.words[2 * i], tokens.words[2 * i + 1]);
  }
};

// The steps from `first` to before `end`, `stride` apart.
struct Steps {
  int first, end, stride;
};

// The steps that this block takes when `splits` blocks share K.
__device__ __forceinline__ Steps steps_of_block(const Problem& p) {
  const int steps = ceil_div(p.x.k, kStepCols), each = ceil_div(steps, p.splits);
  const int first = min(int(blockIdx.y) * each, steps);
  return {first, min(first + each, steps), 1};
}

// One row's or token's fp32 scales along K. A scale that covers all of K has a stride of zero.
struct ScaleRun {
  const float* first;
  uint32_t stride;

  __device__ __forceinline__ const float* at(int step) const { return first + uint64_t{uint32_t(step)} * stride; }
};

__device__ __forceinline__ ScaleRun scales_of_token(const Input& x, int token) {
  const int per_token = x.scaling == kPerGroup ? ceil_div(x.k, kStepCols) : x.scaling == kPerToken;
  return {x.scales + int64_t{token} * per_token, x.scaling == kPerGroup};
}

// Passes a type to a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

}  // namespace mixedq
