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

MIXEDQ_INLINE int32_t largest_lane(Ints values) {
  int32_t largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = values[lane] > largest ? values[lane] : largest;
  return largest;
}

// Every other lane of two vectors, from lane `kFirst`.
template <int kFirst, int... kLane>
MIXEDQ_INLINE Ints every_other(Ints low, Ints high, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(low, high, Ints{(2 * kLane + kFirst)...});
#endif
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
    return join(every_other<0>(low, high, lanes), every_other<1>(low, high, lanes));
  }
}

MIXEDQ_INLINE Ints largest_of_each(const Ints* vectors) {
  return joined_lanes(vectors, [](Ints first, Ints second) { return maximum(first, second); });
}

MIXEDQ_INLINE Ints sum_of_each(const Ints* vectors) {
  return joined_lanes(vectors, [](Ints first, Ints second) { return first + second; });
}

// A loop that is unrolled whole, so that arrays of vectors stay in registers and shifts are constants.
#define MIXEDQ_EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)
#define MIXEDQ_LAMBDA __attribute__((always_inline))

}  // namespace
}  // namespace mixedq
