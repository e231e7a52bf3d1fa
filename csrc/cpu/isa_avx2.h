// AVX2, FMA and F16C: Haswell, Zen 1 and later. isa_portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define MIXEDQ_VECTOR_BYTES 32
#include "vectors.h"

namespace mixedq {
namespace {

constexpr int kFusedRows = 2, kIntegerTileRows = 4, kFloatTileRows = 6;
constexpr bool kMultipliesBytes = true, kHasVnni = false, kHasGemv = true;

// Left alone, the compiler regroups a chain of integer sums into a tree that does not fit in the registers.
MIXEDQ_INLINE Ints in_order(__m256i sum) { return Ints(in_register(sum)); }

MIXEDQ_INLINE Floats fma(Floats first, Floats second, Floats sum) { return _mm256_fmadd_ps(first, second, sum); }

MIXEDQ_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  return in_order(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(weights), __m256i(x))));
}

MIXEDQ_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  return in_order(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
}

MIXEDQ_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

MIXEDQ_INLINE Words permuted(Words bytes, const uint8_t (&order)[16]) {
  return Words(_mm256_shuffle_epi8(__m256i(bytes), _mm256_broadcastsi128_si256(load<__m128i>(order))));
}

// One shuffle, where widening and shifting would take two instructions.
MIXEDQ_INLINE Floats load_bfloat16(const void* from) {
  const Uints order = {0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(order)));
}

MIXEDQ_INLINE Ints load_bytes(const void* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)from))); }

MIXEDQ_INLINE LaneWords to_words(Ints values) {
  return LaneWords(
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1)));
}

MIXEDQ_INLINE LaneBytes to_bytes(Ints values) {
  const __m128i words = __m128i(to_words(values)), bytes = _mm_packs_epi16(words, words);
  return load<LaneBytes>(&bytes);
}

MIXEDQ_INLINE Floats from_halves(LaneWords halves) { return _mm256_cvtph_ps(__m128i(halves)); }

MIXEDQ_INLINE void from_halves(Words halves, Floats& low, Floats& high) {
  low = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
  high = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
}

}  // namespace
}  // namespace mixedq
