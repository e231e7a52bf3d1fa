// AVX-512 with BF16 and VBMI, for bf16 inputs: Zen 4, Sapphire Rapids and later.
#include <immintrin.h>

#include "gemm.h"

namespace mixedq {
namespace {

// The two bytes of each e4m3 magnitude as a bf16. Shifts alone would turn subnormal codes into subnormal
// bf16 values, which the dot-product instruction reads as zero.
struct ByteTables {
  alignas(64) uint8_t low[128], high[128];
  constexpr ByteTables() : low(), high() {
    for (int code = 1; code < 128; ++code) {
      int exponent = 127;
      float value = e4m3_value(code);
      for (; value >= 2; value /= 2) ++exponent;
      for (; value < 1; value *= 2) --exponent;
      const int bits = exponent << 7 | int((value - 1) * 128);
      low[code] = bits & 0xFF;
      high[code] = bits >> 8;
    }
  }
};
constexpr ByteTables kTables;

struct Avx512Bf16 {
  using Vector = __m512;
  using Operand = uint16_t;
  static constexpr int kLanes = 16, kTileRows = 8;
  static constexpr float kDecodeGain = 1;

  // Bytes interleave within 128-bit lanes, so `low` has rows 0-3, 8-11, 16-19 and 24-27, and `high` the rest.
  struct Weights {
    __m512i low, high;
  };

  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

  static __m512i look_up(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(_mm512_load_si512(table), codes, _mm512_load_si512(table + 64));
  }

  static Weights decode(const uint8_t* address) {
    constexpr int kFirstOrSecondAndThird = 0xF8;
    const __m512i codes = _mm512_loadu_si512(address), signs = _mm512_set1_epi8(int8_t(0x80));
    const __m512i low = look_up(kTables.low, codes);
    const __m512i high = _mm512_ternarylogic_epi32(look_up(kTables.high, codes), codes, signs, kFirstOrSecondAndThird);
    return {_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)};
  }

  static void accumulate(Vector& low, Vector& high, const Weights& weights, const uint16_t* x) {
    int32_t bits;
    std::memcpy(&bits, x, sizeof bits);
    const __m512bh pair = (__m512bh)_mm512_set1_epi32(bits);
    low = _mm512_dpbf16_ps(low, (__m512bh)weights.low, pair);
    high = _mm512_dpbf16_ps(high, (__m512bh)weights.high, pair);
  }

  static void put_in_order(Vector& low, Vector& high) {
    const __m512i first_half = _mm512_setr_epi32(0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23);
    const __m512i second_half = _mm512_add_epi32(first_half, _mm512_set1_epi32(8));
    const Vector first = _mm512_permutex2var_ps(low, first_half, high);
    high = _mm512_permutex2var_ps(low, second_half, high);
    low = first;
  }
};

}  // namespace

Status multiply_avx512_bf16(const Problem& problem, ParallelFor parallel_for) {
  if (problem.x_dtype != kBfloat16) return multiply_avx512(problem, parallel_for);
  return Gemm<Avx512Bf16>::run(problem, parallel_for);
}

}  // namespace mixedq
