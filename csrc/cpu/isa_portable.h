// What an instruction set supplies, here for any CPU. The compiler maps these vectors to SSE2 or NEON.
#pragma once

#define MIXEDQ_VECTOR_BYTES 16
#include "vectors.h"

namespace mixedq {
namespace {

// How many rows of x have their sums in registers: while a whole panel is decoded, and for two decoded vectors.
constexpr int kFusedRows = 1, kIntegerTileRows = 4, kFloatTileRows = 4;
// Whether bytes are multiplied, and if so into 16-bit sums or 32-bit ones.
constexpr bool kMultipliesBytes = false, kHasVnni = false;
// Whether one row of x goes to gemv.h.
constexpr bool kHasGemv = false;

MIXEDQ_INLINE Floats fma(Floats first, Floats second, Floats sum) { return first * second + sum; }

// Add to each lane the products of its two pairs of signed words.
MIXEDQ_INLINE Ints dot_words(Ints sum, Ints weights, Ints x) {
  const auto low = [](Ints words) { return Ints(Uints(words) << 16) >> 16; };
  return sum + low(weights) * low(x) + (weights >> 16) * (x >> 16);
}

// Add the products of unsigned bytes and signed ones. It is used only if `kMultipliesBytes`.
template <class Vector>
Vector dot_bytes(Vector sum, Vector weights, Vector x);

// Each byte of `indices` is under 16.
MIXEDQ_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
  uint8_t bytes[kVectorBytes];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

MIXEDQ_INLINE Floats load_bfloat16(const void* from) {
  return Floats(__builtin_convertvector(load<LaneWords>(from), Uints) << 16);
}

MIXEDQ_INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load<LaneBytes>(from), Ints) & 0xFF; }
MIXEDQ_INLINE LaneWords to_words(Ints values) { return __builtin_convertvector(values, LaneWords); }
MIXEDQ_INLINE LaneBytes to_bytes(Ints values) { return __builtin_convertvector(values, LaneBytes); }

// From finite float16 values. Read as if it were normal, a subnormal one is half its value plus 2^-15.
MIXEDQ_INLINE Floats from_halves(LaneWords halves) {
  const Uints bits = __builtin_convertvector(halves, Uints);
  const Floats normal = Floats(((bits & 0x7FFF) << 13) + (112 << 23)), subnormal = normal + normal - 0x1p-14f;
  return Floats(Uints(subnormal < normal ? subnormal : normal) | (bits & 0x8000) << 16);
}

MIXEDQ_INLINE void from_halves(Words halves, Floats& low, Floats& high) {
  low = from_halves(load<LaneWords>(&halves));
  high = from_halves(load<LaneWords>(reinterpret_cast<const char*>(&halves) + sizeof(LaneWords)));
}

}  // namespace
}  // namespace mixedq
