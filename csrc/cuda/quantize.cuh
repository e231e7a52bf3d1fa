// 16-bit inputs to e4m3, as vllm_mixedq/numerics/inputs.py defines it.
#pragma once

#include "formats.cuh"

namespace mixedq {

constexpr float kLargestE4m3 = 448.0f;
constexpr float kSmallestScale = 0x1p-126f;
constexpr int kQuantizeThreads = 256;

template <class Source, int kChunks>
__device__ __forceinline__ float value_at(const Packed<kChunks>& values, int index) {
  return Source::to_float(values.words[index / 2] >> (index % 2 * 16));
}

// This skips a NaN, which still reaches the output as its own code.
template <class Source, int kChunks>
__device__ __forceinline__ float largest_magnitude(const Packed<kChunks>& values) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < 8 * kChunks; ++i) largest = fmaxf(largest, fabsf(value_at<Source>(values, i)));
  return largest;
}

// Over each aligned run of `kLanes` lanes.
template <int kLanes>
__device__ __forceinline__ float largest_of_lanes(float value) {
  static_assert(kLanes <= kWarpLanes && (kLanes & (kLanes - 1)) == 0);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

__device__ __forceinline__ float scale_for(float largest) { return fmaxf(largest / kLargestE4m3, kSmallestScale); }

template <class Source, int kChunks>
__device__ __forceinline__ Packed<kChunks / 2> encode(const Packed<kChunks>& values, float scale) {
  const float reciprocal = scale > 0.0f ? 1.0f / fmaxf(scale, kSmallestScale) : 0.0f;
  // 16-bit values often fall on a tie between two codes, where the reciprocal's last bit would decide.
  // One correction gives the true quotient for far less than a division. An overflow would turn it into NaN.
  const auto quotient = [&](int index) {
    const float value = value_at<Source>(values, index), estimate = value * reciprocal;
    return fabsf(estimate) < kLargestE4m3 ? fmaf(fmaf(-estimate, scale, value), reciprocal, estimate) : estimate;
  };
  Packed<kChunks / 2> codes;
#pragma unroll
  for (int i = 0; i < 2 * kChunks; ++i) {
    codes.words[i] = floats_to_e4m3(quotient(4 * i), quotient(4 * i + 1)) |
                     uint32_t{floats_to_e4m3(quotient(4 * i + 2), quotient(4 * i + 3))} << 16;
  }
  return codes;
}

using Piece = Packed<2 * kPieceCols / kChunkBytes>;

// Zeros past the end of the row.
__device__ __forceinline__ Piece load_piece(const Input& x, int token, int col) {
  const uint8_t* source = x.values + token * x.row_bytes + 2 * col;
  Piece piece;
  piece.set_chunk(0, load_chunk(source, col < x.k));
  piece.set_chunk(1, load_chunk(source + kChunkBytes, col < x.k));
  return piece;
}

template <class Source>
__device__ __forceinline__ void store_piece(const Quantization& q, int token, int col, const Piece& piece,
                                            float scale) {
  if (col >= q.x.k) return;
  const Packed<1> codes = encode<Source>(piece, scale);
  const uint4 chunk = {codes.words[0], codes.words[1], codes.words[2], codes.words[3]};
  *reinterpret_cast<uint4*>(q.codes + int64_t{token} * q.x.k + col) = chunk;
}

constexpr int kGroupLanes = kStepCols / kPieceCols;
constexpr int kGroupsABlock = kQuantizeThreads / kGroupLanes;

// For group and static scales. Eight lanes take a group; groups are numbered through all the tokens.
template <class Source>
__global__ void __launch_bounds__(kQuantizeThreads) quantize_groups(const Quantization q) {
  if constexpr (kSm >= Fp8::kFirstSm) {
    const uint32_t groups = ceil_div(q.x.k, kStepCols), group = blockIdx.x * kGroupsABlock + threadIdx.x / kGroupLanes;
    const int token = group / groups;
    // Spare lanes stay for the shuffles, and stand past the end of a row.
    const int col = token < q.x.m ? group % groups * kStepCols + threadIdx.x % kGroupLanes * kPieceCols : q.x.k;
    const Piece piece = load_piece(q.x, token, col);
    float scale;
    if (q.x.scaling == kStatic) {
      scale = *q.x.scales;
    } else {
      scale = scale_for(largest_of_lanes<kGroupLanes>(largest_magnitude<Source>(piece)));
      if (token < q.x.m && threadIdx.x % kGroupLanes == 0) q.scales[group] = scale;
    }
    store_piece<Source>(q, token, col, piece, scale);
  } else {
    __trap();
  }
}

constexpr int kQuantizeWarps = kQuantizeThreads / kWarpLanes;
constexpr int kQuantizeSharedBytes = kQuantizeWarps * sizeof(float);

// A block takes a token. The first 8192 columns wait in registers; the rest are read again, from the cache.
template <class Source>
__global__ void __launch_bounds__(kQuantizeThreads) quantize_tokens(const Quantization q) {
  if constexpr (kSm >= Fp8::kFirstSm) {
    constexpr int kSweepCols = kQuantizeThreads * kPieceCols;
    const int token = blockIdx.x, first_col = threadIdx.x * kPieceCols;
    const Piece held[] = {load_piece(q.x, token, first_col), load_piece(q.x, token, first_col + kSweepCols)};
    float largest = fmaxf(largest_magnitude<Source>(held[0]), largest_magnitude<Source>(held[1]));
#pragma unroll 2
    for (int col = first_col + 2 * kSweepCols; col < q.x.k; col += kSweepCols) {
      largest = fmaxf(largest, largest_magnitude<Source>(load_piece(q.x, token, col)));
    }

    float* warp_largest = reinterpret_cast<float*>(shared_memory());
    largest = largest_of_lanes<kWarpLanes>(largest);
    if (threadIdx.x % kWarpLanes == 0) warp_largest[threadIdx.x / kWarpLanes] = largest;
    __syncthreads();
    const float scale = scale_for(largest_of_lanes<kQuantizeWarps>(warp_largest[threadIdx.x % kQuantizeWarps]));
    if (threadIdx.x == 0) q.scales[token] = scale;

    store_piece<Source>(q, token, first_col, held[0], scale);
    store_piece<Source>(q, token, first_col + kSweepCols, held[1], scale);
#pragma unroll 1
    for (int col = first_col + 2 * kSweepCols; col < q.x.k; col += kSweepCols) {
      store_piece<Source>(q, token, col, load_piece(q.x, token, col), scale);
    }
  } else {
    __trap();
  }
}

}  // namespace mixedq
