// From fp32 sums to the output, four features at a time.
#pragma once

#include "step.cuh"
#include "work.cuh"

namespace mixedq {

constexpr int kReduceThreads = 256;

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// Writes features `row` to `row + 3` of any token, or the first `rows_left` of them.
class OutputRun {
 public:
  __device__ __forceinline__ OutputRun(const Problem& p, int expert, int row, int rows_left)
      : p_(p), row_(row), rows_left_(rows_left) {
    const auto bias = [&](int i) {
      return p.bias && i < rows_left ? widen(p.bias[expert * p.bias_stride + row + i], p.x.dtype) : 0.0f;
    };
    bias_ = {bias(0), bias(1), bias(2), bias(3)};
  }

  // `row` counts from the first of the work's part.
  __device__ __forceinline__ OutputRun(const Work& work, int row)
      : OutputRun(work.p, work.expert, work.part().first_row + row, work.part().n - row) {}

  // Takes the sums over this block's part of K. A `line` of -1 is an empty slot.
  __device__ __forceinline__ void store(int line, float4 sums) const {
    if (line < 0 || rows_left_ <= 0) return;
    if (p_.splits > 1) {
      *partial_sums(blockIdx.y, line) = sums;
    } else {
      finish(line, sums);
    }
  }

  __device__ __forceinline__ float4* partial_sums(int split, int line) const {
    const int64_t run = (int64_t{split} * p_.x.m + line) * ceil_div(p_.n, kRunRows) + row_ / kRunRows;
    return reinterpret_cast<float4*>(p_.partial_sums) + run;
  }

  __device__ __forceinline__ void finish(int line, float4 sums) const {
    sums = sums + bias_;
    if (p_.routing.pair_scales) sums = sums * __ldca(p_.routing.pair_scales + line);
    const Dtype dtype = p_.x.dtype;
    const uint32_t bits[] = {narrow(sums.x, dtype), narrow(sums.y, dtype), narrow(sums.z, dtype),
                             narrow(sums.w, dtype)};
    uint16_t* out = p_.out + line * p_.out_stride + row_;
    if (rows_left_ >= kRunRows && reinterpret_cast<uintptr_t>(out) % sizeof(uint2) == 0) {
      *reinterpret_cast<uint2*>(out) = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
      return;
    }
#pragma unroll
    for (int i = 0; i < kRunRows; ++i) {
      if (i < rows_left_) out[i] = bits[i];
    }
  }

 private:
  const Problem& p_;
  int row_, rows_left_;
  float4 bias_;
};

// What the sums of a run of rows are still to be multiplied by.
template <class Parts>
__device__ __forceinline__ float4 factors_of(const Work& work, int row, float gain) {
  const auto factor = [&](int i) { return gain * Parts::row_factor(work, row + i); };
  return {factor(0), factor(1), factor(2), factor(3)};
}

// Adds the splits in order. Atomics would save this launch, but give a different result on each run.
__global__ void __launch_bounds__(kReduceThreads) reduce_splits(const __grid_constant__ Problem p) {
  const int blocks_a_token = ceil_div(p.n, kRunRows * kReduceThreads);
  const int token = blockIdx.x / blocks_a_token;
  const int row = (blockIdx.x % blocks_a_token * kReduceThreads + threadIdx.x) * kRunRows;
  if (row >= p.n) return;
  const OutputRun output(p, 0, row, p.n - row);
  float4 sums = {};
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split) sums = sums + *output.partial_sums(split, token);
  output.finish(token, sums);
}

}  // namespace mixedq
