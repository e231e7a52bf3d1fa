// Vectors of MIXEDQ_VECTOR_BYTES bytes, in the compiler's own notation. An isa_*.h adds what it cannot express.
#pragma once

#include <utility>

#include "convert.h"

namespace mixedq {
namespace {

constexpr int kVectorBytes = MIXEDQ_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
constexpr int kPanelVectors = kPanelRows / kLanes;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Uints __attribute__((vector_size(kVectorBytes)));
typedef int16_t SignedWords __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Words __attribute__((vector_size(kVectorBytes)));
// These two have as many lanes as `Floats`.
typedef uint16_t LaneWords __attribute__((vector_size(2 * kLanes)));
typedef int8_t LaneBytes __attribute__((vector_size(kLanes)));

MIXEDQ_INLINE Floats broadcast(float value) { return value - Floats{}; }
MIXEDQ_INLINE Ints broadcast(int32_t value) { return value + Ints{}; }
MIXEDQ_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
MIXEDQ_INLINE Ints maximum(Ints first, Ints second) { return first > second ? first : second; }
MIXEDQ_INLINE Ints minimum(Ints first, Ints second) { return first < second ? first : second; }
// These order as the magnitudes do, with infinity and then NaN above the rest.
MIXEDQ_INLINE Ints magnitude_bits(Floats values) { return Ints(values) & 0x7FFFFFFF; }
constexpr int32_t kInfinityBits = 0x7F800000;

// To nearest, ties to even, for magnitudes under 2^22.
MIXEDQ_INLINE Ints rounded(Floats values) { return Ints(Uints(values + 0x1.8p23f) - 0x4B400000); }

// As `to_bfloat16` rounds, with the sign extended.
MIXEDQ_INLINE Ints bfloat16_bits(Floats values) {
  const Uints bits = Uints(values);
  return values != values ? broadcast(0x7FC0) : Ints(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

MIXEDQ_INLINE int32_t largest_lane(Ints values) {
  int32_t largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = values[lane] > largest ? values[lane] : largest;
  return largest;
}

// Lane `i` is lane `i ^ kFlip`: of `high` if `i` has the bit `kBit`, and otherwise of `low`.
template <int kBit, int kFlip, int... kLane>
MIXEDQ_INLINE Ints blended(Ints low, Ints high, std::integer_sequence<int, kLane...>) {
  return MIXEDQ_SHUFFLE(low, high, ((kLane & kBit ? kLanes : 0) + (kLane ^ kFlip))...);
}

// Lane `i` of the result joins all the lanes of `vectors[i]`. That takes far fewer shuffles than joining each alone.
template <int kCount = kLanes, class Join>
MIXEDQ_INLINE Ints joined_lanes(const Ints* vectors, Join join) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    const Ints low = joined_lanes<kCount / 2>(vectors, join);
    const Ints high = joined_lanes<kCount / 2>(vectors + kCount / 2, join);
    return join(blended<kCount / 2, 0>(low, high, lanes), blended<kCount / 2, kCount / 2>(low, high, lanes));
  }
}

MIXEDQ_INLINE Ints largest_of_each(const Ints* vectors) {
  return joined_lanes(vectors, [](Ints first, Ints second) { return maximum(first, second); });
}

MIXEDQ_INLINE Ints sum_of_each(const Ints* vectors) {
  return joined_lanes(vectors, [](Ints first, Ints second) { return first + second; });
}

// The same address, but the compiler loads from it again, where it would have kept values and then spilled them.
template <class T>
MIXEDQ_INLINE T* opaque(T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

// The same vector, which the compiler must now hold in a register: it can neither load it again nor see how it was
// made.
template <class Vector>
MIXEDQ_INLINE Vector in_register(Vector vector) {
#ifdef __AVX2__
  asm("" : "+x"(vector));
#endif
  return vector;
}

// A loop that is unrolled whole, so that arrays of vectors stay in registers and shifts are constants.
#define MIXEDQ_EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)
#define MIXEDQ_LAMBDA __attribute__((always_inline))

// Call `body(i)` for each vector of a segment that is `width` columns wide.
template <class Body>
MIXEDQ_INLINE void for_each_vector(uint64_t width, Body body) {
  constexpr int kUnitVectors = unit_cols(8) / kLanes;
  uint64_t first = 0;
  do {
    MIXEDQ_EACH(i, kUnitVectors) {
      body(first + i);
    }
  } while ((first += kUnitVectors) < width / kLanes);
}

}  // namespace
}  // namespace mixedq
