// AVX-512 in float32: Skylake-SP and later, and inputs other than bf16 on any AVX-512 CPU.
#include <immintrin.h>

#include "gemm.h"

namespace mixedq {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int kLanes = 16, kTileRows = 8;
  static constexpr float kDecodeGain = 256;

  static Vector broadcast(float value) { return _mm512_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

  // As in form_avx2.cpp, by way of float16.
  static Vector decode_high_bytes(__m256i pairs) {
    return _mm512_cvtph_ps(_mm256_and_si256(_mm256_srai_epi16(pairs, 1), _mm256_set1_epi16(int16_t(0xBF80))));
  }

  static void decode_pairs(const uint8_t* codes, Vector& first_col, Vector& second_col) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
    first_col = decode_high_bytes(_mm256_slli_epi16(pairs, 8));
    second_col = decode_high_bytes(pairs);
  }
};

}  // namespace

Status multiply_avx512(const Problem& problem, ParallelFor parallel_for) {
  return Gemm<Float32Simd<Avx512>>::run(problem, parallel_for);
}

}  // namespace mixedq
