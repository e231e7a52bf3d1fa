// Conversions between float32 and the narrow types.
#pragma once

#include <cstring>

#include "problem.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace mixedq {
namespace {

template <class To, class From>
MIXEDQ_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
MIXEDQ_INLINE T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
MIXEDQ_INLINE void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

// The lanes at these constant indices, of two vectors of integers laid end to end.
#ifdef __clang__
#define MIXEDQ_SHUFFLE(first, second, ...) __builtin_shufflevector(first, second, __VA_ARGS__)
#else
#define MIXEDQ_SHUFFLE(first, second, ...) __builtin_shuffle(first, second, decltype(first){__VA_ARGS__})
#endif

// The value of a finite code of a narrow floating-point type.
constexpr float float_value(int code, int bits, int exponent_bits) {
  const int mantissa_bits = bits - 1 - exponent_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = (code >> mantissa_bits) & ((1 << exponent_bits) - 1), one = 1 << mantissa_bits;
  const int64_t units = exponent ? int64_t{one + code % one} << (exponent - 1) : code % one;
  return float(code >> (bits - 1) ? -units : units) / float(one << (bias - 1));
}

inline float from_bfloat16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_as<uint32_t>(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

inline float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFF, rebias = magnitude >= 0x7C00 ? 224 : 112;
  const float value = magnitude < 0x400 ? magnitude * 0x1p-24f : bits_as<float>((magnitude << 13) + (rebias << 23));
  return bits & 0x8000 ? -value : value;
}

inline uint16_t to_float16(float value) {
  const uint32_t bits = bits_as<uint32_t>(value), sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return sign | 0x7E00;
  if (magnitude >= (143u << 23)) return sign | 0x7C00;
  // Adding 0.5 makes the hardware round a subnormal to a multiple of 2^-24.
  if (magnitude < (113u << 23)) return sign | (bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) & 0x7FF);
  return sign | ((magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13);
}

inline float scale_at(const uint8_t* scales, int64_t index, Dtype dtype) {
  if (dtype == kFloat32) return load<float>(scales + 4 * index);
  if (dtype == kUe8m0) return bits_as<float>(uint32_t{scales[index]} << 23);
  if (dtype == kE4m3) return float_value(scales[index], 8, 4);
  const uint16_t bits = load<uint16_t>(scales + 2 * index);
  return dtype == kBfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

inline void widen(const void* base, int64_t offset, Dtype dtype, int64_t count, float* to) {
  if (dtype == kFloat32) {
    std::memcpy(to, static_cast<const float*>(base) + offset, count * sizeof(float));
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(base) + offset;
  int64_t i = 0;
  if (dtype == kBfloat16) {
    for (; i < count; ++i) to[i] = from_bfloat16(from[i]);
  }
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
#endif
  for (; i < count; ++i) to[i] = from_float16(from[i]);
}

inline void narrow(const float* from, int64_t count, void* base, int64_t offset, Dtype dtype) {
  if (dtype == kFloat32) {
    std::memcpy(static_cast<float*>(base) + offset, from, count * sizeof(float));
    return;
  }
  uint16_t* to = static_cast<uint16_t*>(base) + offset;
  int64_t i = 0;
  if (dtype == kBfloat16) {
    for (; i < count; ++i) to[i] = to_bfloat16(from[i]);
  }
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
#endif
  for (; i < count; ++i) to[i] = to_float16(from[i]);
}

}  // namespace
}  // namespace mixedq
