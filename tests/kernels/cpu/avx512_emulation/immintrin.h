// The AVX-512 intrinsics that csrc/cpu uses, in plain C++, so that those forms are tested on any machine.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef long long __m128i __attribute__((vector_size(16)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));

// Their callers are large enough already.
#define INTRINSIC static __attribute__((noinline, unused, no_sanitize("address", "undefined")))

template <class Lane, class Vector>
INTRINSIC Lane lane(const Vector& vector, int index) {
  Lane value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value, sizeof value);
  return value;
}

// A vector whose lane `i` is the expression.
#define LANES(Vector, Lane, expression)                                            \
  {                                                                                \
    Lane lanes[sizeof(Vector) / sizeof(Lane)];                                     \
    for (int i = 0; i < int(sizeof lanes / sizeof(Lane)); ++i) lanes[i] = expression; \
    return lane<Vector>(lanes, 0);                                                 \
  }

template <class First, class Second, int kCount>
INTRINSIC int64_t dot(const __m512i& a, const __m512i& b, int i) {
  int64_t sum = 0;
  for (int j = i * kCount; j < (i + 1) * kCount; ++j) sum += int64_t{lane<First>(a, j)} * lane<Second>(b, j);
  return sum;
}

INTRINSIC int16_t saturated(int64_t value) { return value > INT16_MAX ? INT16_MAX : value < INT16_MIN ? INT16_MIN : value; }

INTRINSIC float half_value(uint16_t bits) {
  const int exponent = (bits >> 10) & 31, mantissa = bits & 1023;
  const float magnitude = exponent ? std::ldexp(1024 + mantissa, exponent - 25) : std::ldexp(mantissa, -24);
  return bits >> 15 ? -magnitude : magnitude;
}

// The dot product reads a subnormal as zero.
INTRINSIC float bf16_operand(const __m512bh& values, int index) {
  const uint32_t bits = uint32_t{lane<uint16_t>(values, index)} << 16;
  return bits & 0x7F800000 ? lane<float>(bits, 0) : 0;
}

INTRINSIC float bf16_product(float sum, const __m512bh& a, const __m512bh& b, int index) {
  return std::fma(bf16_operand(a, index), bf16_operand(b, index), sum);
}

INTRINSIC uint8_t interleaved(const __m512i& a, const __m512i& b, int i, int first) {
  return lane<uint8_t>(i % 2 ? b : a, i / 16 * 16 + first + i % 16 / 2);
}

INTRINSIC __m512i _mm512_madd_epi16(__m512i a, __m512i b) LANES(__m512i, uint32_t, (dot<int16_t, int16_t, 2>(a, b, i)))
INTRINSIC __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) LANES(__m512i, int16_t, saturated(dot<uint8_t, int8_t, 2>(a, b, i)))
INTRINSIC __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b)
    LANES(__m512i, uint32_t, (lane<int32_t>(sum, i) + dot<int16_t, int16_t, 2>(a, b, i)))
INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b)
    LANES(__m512i, uint32_t, (lane<int32_t>(sum, i) + dot<uint8_t, int8_t, 4>(a, b, i)))
INTRINSIC __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 sum) LANES(__m512, float, std::fma(a[i], b[i], sum[i]))
INTRINSIC __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b)
    LANES(__m512, float, bf16_product(bf16_product(sum[i], a, b, 2 * i + 1), a, b, 2 * i))

INTRINSIC __m512i _mm512_cvtepu8_epi32(__m128i a) LANES(__m512i, int32_t, lane<uint8_t>(a, i))
INTRINSIC __m512i _mm512_cvtepu16_epi32(__m256i a) LANES(__m512i, int32_t, lane<uint16_t>(a, i))
INTRINSIC __m128i _mm512_cvtepi32_epi8(__m512i a) LANES(__m128i, uint8_t, lane<int32_t>(a, i))
INTRINSIC __m256i _mm512_cvtepi32_epi16(__m512i a) LANES(__m256i, uint16_t, lane<int32_t>(a, i))
INTRINSIC __m512 _mm512_cvtph_ps(__m256i a) LANES(__m512, float, half_value(lane<uint16_t>(a, i)))

INTRINSIC __m256i _mm512_castsi512_si256(__m512i a) { return lane<__m256i>(a, 0); }
INTRINSIC __m256i _mm512_extracti64x4_epi64(__m512i a, int half) { return lane<__m256i>(a, half); }
INTRINSIC __m512i _mm512_broadcast_i32x4(__m128i a) LANES(__m512i, int32_t, lane<int32_t>(a, i % 4))
INTRINSIC __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) LANES(__m512i, uint8_t, interleaved(a, b, i, 0))
INTRINSIC __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) LANES(__m512i, uint8_t, interleaved(a, b, i, 8))
INTRINSIC __m512i _mm512_permutexvar_epi64(__m512i order, __m512i a) LANES(__m512i, int64_t, a[order[i] & 7])
INTRINSIC __m512i _mm512_permutex2var_epi8(__m512i a, __m512i order, __m512i b)
    LANES(__m512i, uint8_t, lane<uint8_t>(lane<uint8_t>(order, i) & 64 ? b : a, lane<uint8_t>(order, i) & 63))
INTRINSIC __m512i _mm512_shuffle_epi8(__m512i a, __m512i order)
    LANES(__m512i, uint8_t, lane<int8_t>(order, i) < 0 ? 0 : lane<uint8_t>(a, i / 16 * 16 + lane<uint8_t>(order, i) % 16))
