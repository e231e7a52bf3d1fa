// Replaces csrc/cuda/ptx.cuh. Numbers are converted by their definitions, not by the kernels' bit tricks.
#pragma once

#include <cuda_runtime.h>

namespace emulator {

// A small float. Without infinities, as e4m3 is, only the last code is special.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct Format {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits, kLowestExponent = 2 - (1 << (kExponentBits - 1));
  static constexpr uint32_t kSign = 1u << (kBits - 1), kOne = 1u << kMantissaBits, kNan = kSign - 1;
  // Where rounding stops: at infinity, or at the largest number.
  static constexpr uint32_t kTop = kHasInfinity ? kSign - kOne : kNan - 1;

  static float compute(uint32_t code) {
    const uint32_t magnitude = code & kNan, exponent = magnitude / kOne;
    const int power = kLowestExponent + (exponent ? exponent - 1 : 0) - kMantissaBits;
    float value = std::ldexp(float(magnitude % kOne + (exponent ? kOne : 0)), power);
    if (kHasInfinity && magnitude == kTop) value = INFINITY;
    if (magnitude > kTop) value = NAN;
    return code & kSign ? -value : value;
  }

  static inline const float* const kValues = [] {
    static float values[1 << kBits];
    for (uint32_t code = 0; code < 1 << kBits; ++code) values[code] = compute(code);
    return values;
  }();

  static float decode(uint32_t word, int index = 0) { return kValues[word >> index * kBits & (2 * kSign - 1)]; }

  static uint32_t encode(float value) {
    if (std::isnan(value)) return kNan;
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    if (std::isinf(value)) return sign | kTop;
    const int exponent = value == 0 || std::ilogb(value) < kLowestExponent ? kLowestExponent : std::ilogb(value);
    const uint32_t steps = std::nearbyint(std::ldexp(std::fabs(value), kMantissaBits - exponent));
    return sign | min((exponent - kLowestExponent) * kOne + steps, kTop);
  }

  // Multiplies or adds each half of two words.
  [[gnu::noinline]] static uint32_t on_pairs(uint32_t left, uint32_t right, bool multiplies) {
    const auto result = [&](int half) {
      const float a = decode(left, half), b = decode(right, half);
      return encode(multiplies ? a * b : a + b);
    };
    return result(0) | result(1) << 16;
  }
};

using E4m3 = Format<4, 3, false>;
using Fp16 = Format<5, 10, true>;
using Bf16 = Format<8, 7, true>;

template <class Type, int kRegisters>
[[gnu::noinline]] void mma_of(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  constexpr int kEach = 32 / Type::kBits;
  float left[kRegisters * kEach], right[kRegisters * kEach / 2];
  for (int i = 0; i < kRegisters * kEach; ++i) left[i] = Type::decode(a[i / kEach], i % kEach);
  for (int i = 0; i < kRegisters * kEach / 2; ++i) right[i] = Type::decode(i < kEach ? b0 : b1, i % kEach);
  mma(sums, left, right, 2 * kRegisters * kEach, kEach);
}

}  // namespace emulator

namespace mixedq {

constexpr int kSm = EMULATED_SM;

using emulator::commit_copies;
using emulator::shared_memory;

inline void wait_for_previous_kernel() {
  if (kSm >= 90) emulator::wait_for_previous_kernel();
}

inline void let_next_kernel_start() {}

template <bool kInverts = false>
uint32_t and_or(uint32_t word, uint32_t mask, uint32_t other) {
  return ((kInverts ? ~word : word) & mask) | other;
}

inline uint4 load_once(const uint8_t* source) { return __ldg(reinterpret_cast<const uint4*>(source)); }

// The source is read here, where the sanitizer sees it.
template <int kBytes>
void copy_async(void* shared, const void* source, bool is_inside) {
  emulator::require_aligned(shared, kBytes);
  emulator::require_readable(source, kBytes, emulator::kInOrder);
  uint32_t words[kBytes / 4] = {};
  for (int i = 0; is_inside && i < kBytes / 4; ++i) words[i] = static_cast<const uint32_t*>(source)[i];
  emulator::start_copy(shared, words, kBytes);
}

template <int kBytes>
void copy_async_if(void* shared, const void* source, bool is_wanted) {
  if (is_wanted) copy_async<kBytes>(shared, source, true);
}

template <class T>
T kept(T value) {
  return value;
}

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

inline void mma_e4m3(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma_of<emulator::E4m3, 4>(sums, a, b0, b1);
}

inline void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma_of<emulator::Bf16, 4>(sums, a, b0, b1);
}

inline void mma_fp16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma_of<emulator::Fp16, 4>(sums, a, b0, b1);
}

inline void mma_fp16_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  emulator::mma_of<emulator::Fp16, 2>(sums, a, b, 0);
}

template <int kPair>
uint32_t sign_extend_pair(uint32_t word) {
  const int8_t low = word >> 16 * kPair, high = word >> (16 * kPair + 8);
  return uint16_t(low) | uint32_t{uint16_t(high)} << 16;
}

inline uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) { return emulator::Bf16::on_pairs(a, b, true); }
inline uint32_t multiply_fp16_pairs(uint32_t a, uint32_t b) { return emulator::Fp16::on_pairs(a, b, true); }
inline uint32_t add_bf16_pairs(uint32_t a, uint32_t b) { return emulator::Bf16::on_pairs(a, b, false); }
inline uint32_t add_fp16_pairs(uint32_t a, uint32_t b) { return emulator::Fp16::on_pairs(a, b, false); }

inline float fp16_to_float(uint16_t bits) { return emulator::Fp16::decode(bits); }
inline uint16_t float_to_fp16(float value) { return emulator::Fp16::encode(value); }
inline uint16_t float_to_bf16(float value) { return emulator::Bf16::encode(value); }

inline uint32_t e4m3_to_fp16_pair(uint16_t codes) {
  const auto half = [&](int index) { return emulator::Fp16::encode(emulator::E4m3::decode(codes, index)); };
  return half(0) | half(1) << 16;
}

inline uint16_t floats_to_e4m3(float first, float second) {
  return emulator::E4m3::encode(first) | emulator::E4m3::encode(second) << 8;
}

}  // namespace mixedq
