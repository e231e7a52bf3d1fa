// AVX2, FMA and F16C: Haswell, Zen 1 and later.
#include <immintrin.h>

#include "gemm.h"

namespace mixedq {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int kLanes = 8, kTileRows = 4;
  static constexpr float kDecodeGain = 256;

  static Vector broadcast(float value) { return _mm256_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

  // Moved one bit down from the sign, an e4m3 code is a float16 of 1/256 its value, subnormals included.
  static Vector decode_high_bytes(__m128i pairs) {
    return _mm256_cvtph_ps(_mm_and_si128(_mm_srai_epi16(pairs, 1), _mm_set1_epi16(int16_t(0xBF80))));
  }

  static void decode_pairs(const uint8_t* codes, Vector& first_col, Vector& second_col) {
    const __m128i pairs = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
    first_col = decode_high_bytes(_mm_slli_epi16(pairs, 8));
    second_col = decode_high_bytes(pairs);
  }
};

}  // namespace

Status multiply_avx2(const Problem& problem, ParallelFor parallel_for) {
  return Gemm<Float32Simd<Avx2>>::run(problem, parallel_for);
}

}  // namespace mixedq
