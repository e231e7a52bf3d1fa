// From fp32 sums to the output, four features at a time.
#pragma once

#include "formats.cuh"

namespace mixedq {

constexpr int kRunRows = 4;
constexpr int kReduceThreads = 256;

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// Writes features `row` to `row + 3` of any token.
class OutputRun {
 public:
  __device__ __forceinline__ OutputRun(const Problem& p, int row)
      : p_(p), row_(row), bias_{bias_of(p, row), bias_of(p, row + 1), bias_of(p, row + 2), bias_of(p, row + 3)} {}

  // Takes the sums over this block's part of K.
  __device__ __forceinline__ void store(int token, float4 sums) const {
    if (token >= p_.x.m || row_ >= p_.n) return;
    if (p_.splits > 1) {
      *partial_sums(blockIdx.y, token) = sums;
    } else {
      finish(token, sums);
    }
  }

  __device__ __forceinline__ float4* partial_sums(int split, int token) const {
    const int64_t line = int64_t{split} * p_.x.m + token;
    return reinterpret_cast<float4*>(p_.partial_sums) + line * ceil_div(p_.n, kRunRows) + row_ / kRunRows;
  }

  __device__ __forceinline__ void finish(int token, float4 sums) const {
    sums = sums + bias_;
    const uint32_t bits[kRunRows] = {narrow(sums.x), narrow(sums.y), narrow(sums.z), narrow(sums.w)};
    uint16_t* out = p_.out + int64_t{token} * p_.n + row_;
    if (p_.n % kRunRows == 0) {
      *reinterpret_cast<uint2*>(out) = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
      return;
    }
#pragma unroll
    for (int i = 0; i < kRunRows; ++i) {
      if (row_ + i < p_.n) out[i] = bits[i];
    }
  }

 private:
  static __device__ __forceinline__ float bias_of(const Problem& p, int row) {
    if (p.bias == nullptr || row >= p.n) return 0.0f;
    return p.x.dtype == kBfloat16 ? Bf16::to_float(p.bias[row]) : Fp16::to_float(p.bias[row]);
  }

  __device__ __forceinline__ uint16_t narrow(float value) const {
    if constexpr (kSm >= Bf16::kFirstSm) {
      if (p_.x.dtype == kBfloat16) return float_to_bf16(value);
    }
    return float_to_fp16(value);
  }

  const Problem& p_;
  int row_;
  float4 bias_;
};

// Adds the splits in order. Atomics would save this launch, but give a different result on each run.
__global__ void __launch_bounds__(kReduceThreads) reduce_splits(const Problem p) {
  const int blocks_a_token = ceil_div(p.n, kRunRows * kReduceThreads);
  const int token = blockIdx.x / blocks_a_token;
  const int row = (blockIdx.x % blocks_a_token * kReduceThreads + threadIdx.x) * kRunRows;
  if (row >= p.n) return;
  const OutputRun output(p, row);
  float4 sums = {};
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split) sums = sums + *output.partial_sums(split, token);
  output.finish(token, sums);
}

}  // namespace mixedq
