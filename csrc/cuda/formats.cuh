// The three types that tensor cores multiply in, and how e4m3 weights reach each of them exactly.
#pragma once

#include "problem.h"
#include "ptx.cuh"

namespace mixedq {

constexpr int kWarpLanes = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFFu;
constexpr int kChunkBytes = sizeof(uint4);
// Multiplying 16 bits by this puts them in both halves of a word.
constexpr uint32_t kBothHalves = 0x10001u;
constexpr int kFirstAsyncCopySm = 80;
// On SM90 to SM110, ptxas turns an FP8 `mma` into fp16 ones, plus four additions that we save by doing it ourselves.
constexpr bool kHasFp8Mma = kSm == 89 || kSm >= 120;

// Never overflows, unlike adding first.
__host__ __device__ constexpr int ceil_div(int dividend, int divisor) {
  return dividend / divisor + (dividend % divisor != 0);
}

// Sign-extending a code and shifting it lines its exponent and mantissa up with a 16-bit float's, subnormals
// included. The mask clears the copies of the sign in between. What is left is a difference of exponent biases.

struct Fp16 {
  static constexpr int kBytes = 2, kFirstSm = 75, kMantissaBits = 10, kBias = 15;
  static constexpr Dtype kDtype = kFloat16;
  // Decoded weights are 2^8 too small; the finished sums make up for it.
  static constexpr float kGain = 256.0f;

  template <int kPair>
  static __device__ __forceinline__ uint32_t decode(uint32_t codes) {
    return (sign_extend_pair<kPair>(codes) << 7) & 0xBF80BF80u;
  }
  static __device__ __forceinline__ float to_float(uint16_t bits) { return fp16_to_float(bits); }
  static __device__ __forceinline__ uint32_t from_float(float value) { return float_to_fp16(value); }
  static __device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) { return add_fp16_pairs(a, b); }
  static __device__ __forceinline__ uint32_t multiply(uint32_t a, uint32_t b) { return multiply_fp16_pairs(a, b); }
  static __device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (kSm >= 80) {
      mma_fp16(sums, a, b0, b1);
    } else {
      mma_fp16_k8(sums, a[0], a[1], b0);
      mma_fp16_k8(sums, a[2], a[3], b1);
    }
  }
};

struct Bf16 {
  static constexpr int kBytes = 2, kFirstSm = 80, kMantissaBits = 7, kBias = 127;
  static constexpr Dtype kDtype = kBfloat16;
  static constexpr float kGain = 1.0f;

  // Here the weights are 2^120 too small, and products would underflow if that waited for the end.
  template <int kPair>
  static __device__ __forceinline__ uint32_t decode(uint32_t codes) {
    constexpr uint32_t kTwoTo120 = (127 + 120) << 7;
    return multiply_bf16_pairs((sign_extend_pair<kPair>(codes) << 4) & 0x87F087F0u, kTwoTo120 * kBothHalves);
  }
  static __device__ __forceinline__ float to_float(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static __device__ __forceinline__ uint32_t from_float(float value) { return float_to_bf16(value); }
  static __device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) { return add_bf16_pairs(a, b); }
  static __device__ __forceinline__ uint32_t multiply(uint32_t a, uint32_t b) { return multiply_bf16_pairs(a, b); }
  static __device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    mma_bf16(sums, a, b0, b1);
  }
};

struct Fp8 {
  static constexpr int kBytes = 1, kFirstSm = 89;
  static constexpr float kGain = 1.0f;

  static __device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (kHasFp8Mma) {
      mma_e4m3(sums, a, b0, b1);
    } else {
      mma_as_fp16(sums, a[0], a[1], b0);
      mma_as_fp16(sums, a[2], a[3], b1);
    }
  }

  static __device__ __forceinline__ void mma_as_fp16(float (&sums)[4], uint32_t upper, uint32_t lower, uint32_t b) {
    const uint32_t a[] = {e4m3_to_fp16_pair(upper), e4m3_to_fp16_pair(lower), e4m3_to_fp16_pair(upper >> 16),
                          e4m3_to_fp16_pair(lower >> 16)};
    mma_fp16(sums, a, e4m3_to_fp16_pair(b), e4m3_to_fp16_pair(b >> 16));
  }
};

template <class Format>
constexpr bool kIsFp8 = Format::kBytes == 1;

// 2^exponent, in both halves of a word.
template <class Math>
__host__ __device__ constexpr uint32_t power_pair(int exponent) {
  return (uint32_t(Math::kBias + exponent) << Math::kMantissaBits) * kBothHalves;
}

__device__ __forceinline__ float power_of_two(int exponent) { return __uint_as_float(uint32_t(127 + exponent) << 23); }

// The bits of `value` in a 16-bit dtype that is known only at run time.
__device__ __forceinline__ uint32_t narrow(float value, Dtype dtype) {
  if constexpr (kSm >= Bf16::kFirstSm) {
    if (dtype == kBfloat16) return float_to_bf16(value);
  }
  return float_to_fp16(value);
}

__device__ __forceinline__ float widen(uint16_t bits, Dtype dtype) {
  return dtype == kBfloat16 ? Bf16::to_float(bits) : Fp16::to_float(bits);
}

// Consecutive values of one row, in one thread's registers.
template <int kChunks>
struct Packed {
  uint32_t words[4 * kChunks];

  __device__ __forceinline__ void set_chunk(int chunk, uint4 v) {
    words[4 * chunk] = v.x, words[4 * chunk + 1] = v.y, words[4 * chunk + 2] = v.z, words[4 * chunk + 3] = v.w;
  }
};

// Whatever an earlier kernel may still be writing is read with `__ldca`. ptxas takes the target of an `__ldg` to be
// constant, and is free to move that load above `wait_for_previous_kernel`.
__device__ __forceinline__ uint4 load_chunk(const uint8_t* source, bool is_inside) {
  return is_inside ? __ldca(reinterpret_cast<const uint4*>(source)) : uint4{};
}

}  // namespace mixedq
