// AVX-512 F, BW and VL, with VNNI if MIXEDQ_VNNI is defined. isa_portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define MIXEDQ_VECTOR_BYTES 64
#include "vectors.h"

namespace mixedq {
namespace {

constexpr int kFusedRows = 4, kIntegerTileRows = 8, kFloatTileRows = 8;
constexpr bool kMultipliesBytes = true, kHasGemv = false;

#ifdef MIXEDQ_VNNI
constexpr bool kHasVnni = true;

MIXEDQ_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}

MIXEDQ_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
}
#else
constexpr bool kHasVnni = false;

MIXEDQ_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  return sum + Ints(_mm512_madd_epi16(__m512i(weights), __m512i(x)));
}

MIXEDQ_INLINE Ints dot_bytes(Ints sum, Ints weights, Ints x) {
  return Ints(Words(sum) + Words(_mm512_maddubs_epi16(__m512i(weights), __m512i(x))));
}
#endif

MIXEDQ_INLINE Floats fma(Floats first, Floats second, Floats sum) { return _mm512_fmadd_ps(first, second, sum); }

MIXEDQ_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

MIXEDQ_INLINE Floats load_bfloat16(const void* from) {
  return Floats(Uints(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}

MIXEDQ_INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
MIXEDQ_INLINE LaneWords to_words(Ints values) { return LaneWords(_mm512_cvtepi32_epi16(__m512i(values))); }
MIXEDQ_INLINE LaneBytes to_bytes(Ints values) { return LaneBytes(_mm512_cvtepi32_epi8(__m512i(values))); }
MIXEDQ_INLINE Floats from_halves(LaneWords halves) { return _mm512_cvtph_ps(__m256i(halves)); }

MIXEDQ_INLINE void from_halves(Words halves, Floats& low, Floats& high) {
  low = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves)));
  high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1));
}

}  // namespace
}  // namespace mixedq
