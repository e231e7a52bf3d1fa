// The emulator never sees the text of csrc/cuda/ptx.cuh. Here each wrapper stands beside NVIDIA's own way of
// saying the same, and the test requires ours_X and theirs_X to compile to the same machine code.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "ptx.cuh"

using namespace mixedq;

#define KERNEL(name, ...)                                               \
  extern "C" __global__ void name(uint32_t* words, float* floats) {     \
    uint32_t* w = words + 8 * threadIdx.x;                              \
    [[maybe_unused]] float* f = floats + 4 * threadIdx.x;               \
    __VA_ARGS__;                                                        \
  }

#define MMA_KERNEL(name, ...)                                                                        \
  KERNEL(name, const uint32_t a[] = {w[0], w[1], w[2], w[3]}, b[] = {w[4], w[5]};                    \
         float s[] = {f[0], f[1], f[2], f[3]}; __VA_ARGS__; f[0] = s[0], f[1] = s[1], f[2] = s[2], f[3] = s[3])

#define SUMS s[0], s[1], s[2], s[3]

MMA_KERNEL(ours_mma_e4m3, mma_e4m3(s, a, b[0], b[1]))
MMA_KERNEL(theirs_mma_e4m3, cute::SM89_16x8x32_F32E4M3E4M3F32_TN::fma(SUMS, a[0], a[1], a[2], a[3], b[0], b[1], SUMS))
MMA_KERNEL(ours_mma_bf16, mma_bf16(s, a, b[0], b[1]))
MMA_KERNEL(theirs_mma_bf16, cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(SUMS, a[0], a[1], a[2], a[3], b[0], b[1], SUMS))
MMA_KERNEL(ours_mma_fp16, mma_fp16(s, a, b[0], b[1]))
MMA_KERNEL(theirs_mma_fp16, cute::SM80_16x8x16_F32F16F16F32_TN::fma(SUMS, a[0], a[1], a[2], a[3], b[0], b[1], SUMS))
MMA_KERNEL(ours_mma_fp16_k8, mma_fp16_k8(s, a[0], a[1], b[0]))
MMA_KERNEL(theirs_mma_fp16_k8, cute::SM75_16x8x8_F32F16F16F32_TN::fma(SUMS, a[0], a[1], b[0], SUMS))

KERNEL(ours_to_e4m3, const float2 v = {f[0], f[1]}; w[0] = floats_to_e4m3(v.x, v.y))
KERNEL(theirs_to_e4m3, const float2 v = {f[0], f[1]}; w[0] = __nv_cvt_float2_to_fp8x2(v, __NV_SATFINITE, __NV_E4M3))
KERNEL(ours_from_e4m3, w[0] = e4m3_to_fp16_pair(w[1]))
KERNEL(theirs_from_e4m3, *reinterpret_cast<__half2*>(w) = __nv_cvt_fp8x2_to_halfraw2(w[1], __NV_E4M3))
KERNEL(ours_to_fp16, w[0] = float_to_fp16(f[0]))
KERNEL(theirs_to_fp16, w[0] = __half_as_ushort(__float2half_rn(f[0])))
KERNEL(ours_to_bf16, w[0] = float_to_bf16(f[0]))
KERNEL(theirs_to_bf16, w[0] = __bfloat16_as_ushort(__float2bfloat16_rn(f[0])))
KERNEL(ours_from_fp16, f[0] = fp16_to_float(w[0]))
KERNEL(theirs_from_fp16, f[0] = __half2float(__ushort_as_half(w[0])))
KERNEL(ours_multiply_fp16, w[0] = multiply_fp16_pairs(w[1], w[2]))
KERNEL(theirs_multiply_fp16, auto* pairs = reinterpret_cast<__half2*>(w); pairs[0] = __hmul2(pairs[1], pairs[2]))
KERNEL(ours_add_fp16, w[0] = add_fp16_pairs(w[1], w[2]))
KERNEL(theirs_add_fp16, auto* pairs = reinterpret_cast<__half2*>(w); pairs[0] = __hadd2(pairs[1], pairs[2]))
KERNEL(ours_add_bf16, w[0] = add_bf16_pairs(w[1], w[2]))
KERNEL(theirs_add_bf16, auto* pairs = reinterpret_cast<__nv_bfloat162*>(w); pairs[0] = __hadd2(pairs[1], pairs[2]))
KERNEL(ours_and_or, w[0] = and_or(w[1], w[2], w[3]))
KERNEL(theirs_and_or, w[0] = (w[1] & w[2]) | w[3])
KERNEL(ours_inverted_and_or, w[0] = and_or<true>(w[1], w[2], w[3]))
KERNEL(theirs_inverted_and_or, w[0] = (~w[1] & w[2]) | w[3])
KERNEL(ours_multiply_bf16, w[0] = multiply_bf16_pairs(w[1], w[2]))
KERNEL(theirs_multiply_bf16, auto* pairs = reinterpret_cast<__nv_bfloat162*>(w); pairs[0] = __hmul2(pairs[1], pairs[2]))
