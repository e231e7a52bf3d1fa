// Rows of a weight as plain numbers: an embedding's lookup, and the slabs that cuBLAS multiplies large batches by.
//
// A warp takes 8 rows by one step. Values are exact in fp32, and are rounded once if the output is 16-bit.
#pragma once

#include "codes.cuh"
#include "fp8_weights.cuh"
#include "output.cuh"

namespace mixedq {

constexpr int kDecodeWarps = 4, kDecodeRows = kWarpLanes / kQuadLanes;
// The padding moves each row to other banks.
using DecodedRows = float[kDecodeRows][kStepCols + 4];

// Each of these writes a lane's two pieces of one row into `line`, which is a step long.

template <class Codes>
__device__ __forceinline__ void decode_packed(const Decoding& d, int row, int step, float* line) {
  constexpr int kBits = Codes::kBits;
  const Part& part = d.part;
  const int quad_lane = threadIdx.x % kQuadLanes, tile_row = row % kLaneOrderRows;
  const int64_t tile = row / kLaneOrderRows;
  const uint32_t* source = reinterpret_cast<const uint32_t*>(part.codes) +
                           (tile * ceil_div(d.k, kStepCols) + step) * kBits * kWarpLanes * kRunRows +
                           (tile_row / kRunRows * kQuadLanes + quad_lane) * kRunRows + tile_row % kRunRows;
  uint32_t words[kBits];
#pragma unroll
  for (int i = 0; i < kBits; ++i) words[i] = __ldg(source + i * kWarpLanes * kRunRows);

  const float row_scale = whole_row_scale(part, 0, row);
#pragma unroll
  for (int piece = 0; piece < kLanePieces; ++piece) {
    const int col = AdjacentPieces::piece(quad_lane, piece) * kPieceCols;
    const int64_t group = tile * part.scale_cols + ((step * kStepCols + col) >> part.group_shift);
    float scale = row_scale;
    uint32_t zero = 1u << (kBits - 1);
    if constexpr (Codes::kIsInteger) {
      if (part.group_shift != kWholeRow) scale = scale_at(part, group * kLaneOrderRows + tile_row);
      if (part.zeros) {
        const uint32_t* zeros = part.zeros + group * kBits;
        const int first = tile_row * kBits, last = first + kBits - 1;
        zero = __funnelshift_r(__ldg(zeros + first / 32), __ldg(zeros + last / 32), first) & ((1u << kBits) - 1);
      }
    } else {
      scale *= Codes::scale_from(__ldg(part.scales + group * kLaneOrderRows + tile_row));
    }
#pragma unroll
    for (int i = 0; i < kPieceCols / 4; ++i) {
      const int pair = piece * kPieceCols / 2 + 2 * i;
      const float2 first = Codes::values(words, pair, zero), second = Codes::values(words, pair + 1, zero);
      reinterpret_cast<float4*>(line + col)[i] = float4{first.x, first.y, second.x, second.y} * scale;
    }
  }
}

__device__ __forceinline__ void decode_fp8(const Decoding& d, int row, int step, float* line) {
  const float scale = __ldg(fp8_scales(d.part, 0, row).at(step));
#pragma unroll
  for (int piece = 0; piece < kLanePieces; ++piece) {
    const int col = InterleavedPieces::piece(threadIdx.x % kQuadLanes, piece) * kPieceCols;
    Packed<1> codes;
    codes.set_chunk(
        0, load_chunk(d.part.codes + int64_t{row} * d.k + step * kStepCols + col, step * kStepCols + col < d.k));
#pragma unroll
    for (int i = 0; i < kPieceCols / 4; ++i) {
      const uint32_t first = Fp16::decode<0>(codes.words[i]), second = Fp16::decode<1>(codes.words[i]);
      const float4 values = {Fp16::to_float(first), Fp16::to_float(first >> 16), Fp16::to_float(second),
                             Fp16::to_float(second >> 16)};
      reinterpret_cast<float4*>(line + col)[i] = values * Fp16::kGain * scale;
    }
  }
}

__global__ void __launch_bounds__(kDecodeWarps* kWarpLanes) decode_rows(const __grid_constant__ Decoding d) {
  const int warp = threadIdx.x / kWarpLanes, lane = threadIdx.x % kWarpLanes, steps = ceil_div(d.k, kStepCols);
  const int step_blocks = ceil_div(steps, kDecodeWarps);
  const int first = blockIdx.x / step_blocks * kDecodeRows, step = blockIdx.x % step_blocks * kDecodeWarps + warp;
  if (step >= steps) return;
  DecodedRows& decoded = reinterpret_cast<DecodedRows*>(shared_memory())[warp];

  const int index = min(first + lane / kQuadLanes, d.rows - 1);
  const int64_t row = d.row_numbers ? d.row_numbers[index] : d.first_row + index;
  float* line = decoded[lane / kQuadLanes];
  if (row < 0 || row >= d.part.n) {
    // A row that the weight does not have must neither be read, nor pass for another.
    for (int col = lane % kQuadLanes; col < kStepCols; col += kQuadLanes) line[col] = __uint_as_float(0x7FC00000u);
  } else if (d.part.element == kE4m3) {
    decode_fp8(d, row, step, line);
  } else {
    with_codes(d.part.element, [&](auto tag) { decode_packed<typename decltype(tag)::Type>(d, row, step, line); });
  }

  __syncwarp();  // Passing through shared memory makes each store of the warp consecutive bytes.
#pragma unroll
  for (int i = 0; i < kDecodeRows; ++i) {
    if (first + i >= d.rows) return;
    const float4 v = reinterpret_cast<const float4*>(decoded[i])[lane];
    const int64_t run = (int64_t{first + i} * steps + step) * kWarpLanes + lane;
    if (d.dtype == kFloat32) {
      reinterpret_cast<float4*>(d.out)[run] = v;
    } else {
      const auto both = [&](float low, float high) { return narrow(low, d.dtype) | narrow(high, d.dtype) << 16; };
      reinterpret_cast<uint2*>(d.out)[run] = {both(v.x, v.y), both(v.z, v.w)};
    }
  }
}

}  // namespace mixedq
