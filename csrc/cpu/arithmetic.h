// The ways to multiply, and how each takes its input. An arithmetic has:
//
//   Operand      the type of x; a lane multiplies the `4 / sizeof(Operand)` columns that fill 32 bits
//   Vector       decoded weights, and sums
//   kTileRows    rows of x whose sums fit in registers
//   kRunCols     columns after which `widened` must empty the sums
//   pack         turns a `Stretch` of a row of x into operands, with a `Note` for each segment if `kScalesInput`
//   dot          adds to sums the products of weights and operands
//   put_in_order sorts the rows of two vectors of sums, if the decoder shuffled them
#pragma once

#include "plan.h"

namespace mixedq {
namespace {

// Each operand stands for itself times `scale`. The `sum` of integer ones takes out the weights' zero points.
struct Note {
  float scale;
  int32_t sum;
};

struct InputRow {
  const Problem& problem;
  int64_t offset;
  float int8_scale;

  MIXEDQ_INLINE void read(const Segment& segment, Floats* values) const {
    const int64_t count = segment.end - segment.begin;
    if (count != segment.width || problem.x_dtype != kBfloat16) return read_any(segment, values);
    const uint16_t* from = static_cast<const uint16_t*>(problem.x) + offset + segment.begin;
    for_each_vector(count, [&](int64_t i) MIXEDQ_LAMBDA { values[i] = load_bfloat16(from + i * kLanes); });
  }

  __attribute__((noinline)) void read_any(const Segment& segment, Floats* values) const {
    const int64_t count = segment.end - segment.begin;
    if (count != segment.width) std::memset(values, 0, segment.width * sizeof(float));
    float* to = reinterpret_cast<float*>(values) + segment.begin - segment.first;
    widen(problem.x, offset + segment.begin, problem.x_dtype, count, to);
  }
};

// Up to `kLanes` segments of one row of x, so that each has a lane for its scale, and where they are packed to.
template <class Operand>
struct Stretch {
  const Segment* segments;
  int count, num_digits;
  Operand* batch;
  Note* notes;
  int64_t row, num_rows;

  Operand* operands(int i, int digit = 0) const {
    return batch + segments[i].offset * num_rows + (row + digit) * segments[i].width;
  }
  Note& note(int i, int digit = 0) const { return notes[i * num_rows + row + digit]; }
};

MIXEDQ_INLINE Ints largest_by_lane(const Floats* values, int64_t width) {
  Ints largest{};
  for_each_vector(width, [&](int64_t i) MIXEDQ_LAMBDA { largest = maximum(largest, magnitude_bits(values[i])); });
  return largest;
}

// Zeros can have any scale. A tiny one times a weight's would be subnormal, which is slow on Intel CPUs.
constexpr float kScaleOfZeros = 1;

// As numerics has it. A row that is not finite gets NaN, and so do its outputs.
inline float int8_scale_of(const InputRow& row, const Plan& plan) {
  Ints by_lane{};
  for (int64_t i = 0; i < plan.num_segments; ++i) {
    Floats values[kSegmentCols / kLanes];
    row.read(plan.segments[i], values);
    by_lane = maximum(by_lane, largest_by_lane(values, plan.segments[i].width));
  }
  const int32_t largest = largest_lane(by_lane);
  if (largest == 0) return kScaleOfZeros;
  const float scale = largest < kInfinityBits ? bits_as<float>(largest) / 127 : __builtin_nanf("");
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

MIXEDQ_INLINE Ints clamped(Ints values, int32_t largest) {
  return minimum(maximum(values, broadcast(-largest - 1)), broadcast(largest));
}

struct Defaults {
  static constexpr bool kIsInteger = false, kScalesInput = false;
  static constexpr int kRunCols = kSegmentCols;

  template <class Vector>
  static MIXEDQ_INLINE void put_in_order(Vector&, Vector&) {}
};

struct FloatArithmetic : Defaults {
  using Operand = float;
  using Vector = Floats;
  static constexpr int kTileRows = kFloatTileRows;

  static MIXEDQ_INLINE Floats dot(Floats sum, Floats weights, const float* x) {
    return fma(weights, broadcast(*x), sum);
  }

  static void pack(const InputRow& row, const Stretch<float> to) {
    for (int i = 0; i < to.count; ++i) row.read(to.segments[i], reinterpret_cast<Floats*>(to.operands(i)));
  }
};

// x as 16-bit integers, with a power of two for each segment. That is exact for a bf16 value within 2^7 of the
// segment's largest, and the rest move by about 2^-15 of it at most. A second digit makes that 2^-29.
struct WordArithmetic : Defaults {
  using Operand = int16_t;
  using Vector = Ints;
  static constexpr bool kIsInteger = true, kScalesInput = true;
  static constexpr int kTileRows = kIntegerTileRows, kDigitBits = 14;
  // No operand is larger than this, which is the most that a bf16 value becomes.
  static constexpr int kLargest = 255 << 7;

  static MIXEDQ_INLINE Ints dot(Ints sum, Ints weights, const int16_t* x) {
    return dot_words(sum, weights, broadcast(load<int32_t>(x)));
  }

  template <int... kLane>
  static MIXEDQ_INLINE LaneWords middles_swapped(LaneWords words, std::integer_sequence<int, kLane...>) {
    return MIXEDQ_SHUFFLE(words, words, (kLane ^ (kLane + 1) / 2 % 2 * 3)...);
  }

  // A lane's even bytes are columns 0 and 2 of a step, and its odd bytes are 1 and 3.
  static MIXEDQ_INLINE void store_in_step_order(int16_t* to, Ints values) {
    store(to, middles_swapped(to_words(values), std::make_integer_sequence<int, kLanes>{}));
  }

  static void pack(const InputRow& row, const Stretch<int16_t> to) {
    Floats values[kLanes][kSegmentCols / kLanes];
    Ints by_lane[kLanes];
    for (int i = to.count; i < kLanes; ++i) by_lane[i] = Ints{};
    for (int i = 0; i < to.count; ++i) {
      row.read(to.segments[i], values[i]);
      by_lane[i] = largest_by_lane(values[i], to.segments[i].width);
    }
    const Ints largest = largest_of_each(by_lane);
    // A mantissa above bf16's largest carries into the exponent.
    const Ints exponents = maximum(Ints((Uints(largest) + 0xFFFF) >> 23), broadcast(2 * kDigitBits + 1));
    Floats scales = largest >= kInfinityBits ? broadcast(__builtin_nanf("")) : Floats((exponents - kDigitBits) << 23);
    scales = largest == 0 ? broadcast(kScaleOfZeros) : scales;
    if (row.problem.rounds_to_int8) scales = broadcast(row.int8_scale);
    const bool is_plain = to.num_digits == 1 && !row.problem.rounds_to_int8;
    for (int digit = 0; digit < to.num_digits; ++digit, scales /= 1 << kDigitBits) {
      const Floats inverses = 1 / scales;
      for (int i = 0; i < to.count; ++i) {
        const Floats scale = broadcast(scales[i]), inverse = broadcast(inverses[i]);
        const auto round_each = [&](auto whole_of) MIXEDQ_LAMBDA {
          int16_t* operands = to.operands(i, digit);
          Uints sum{};
          for_each_vector(to.segments[i].width, [&](int64_t vector) MIXEDQ_LAMBDA {
            const Ints whole = whole_of(values[i][vector]);
            store_in_step_order(operands + vector * kLanes, whole);
            sum += Uints(whole);
          });
          // What is not finite rounds to anything, and must not overflow the sums that follow.
          by_lane[i] = scales[i] == scales[i] ? Ints(sum) : Ints{};
        };
        if (is_plain) {
          round_each([&](Floats value) MIXEDQ_LAMBDA { return rounded(value * inverse); });
        } else {
          round_each([&](Floats& value) MIXEDQ_LAMBDA {
            const Ints whole = clamped(rounded(value / scale), kLargest);
            value -= to_floats(whole) * scale;
            return whole;
          });
        }
      }
      const Ints sums = sum_of_each(by_lane);
      for (int i = 0; i < to.count; ++i) to.note(i, digit) = {scales[i], sums[i]};
    }
  }
};

// For int8_token. Without VNNI the sums have 16 bits, which hold only so many products of codes up to `kLargestCode`.
template <int kLargestCode>
struct ByteArithmetic : Defaults {
  using Operand = int8_t;
  using Vector = Ints;
  static constexpr bool kIsInteger = true, kScalesInput = true;
  static constexpr int kTileRows = kIntegerTileRows;
  static constexpr int kRunCols = kHasVnni ? kSegmentCols : 32;
  static_assert(kHasVnni || kRunCols / 2 * kLargestCode * 128 <= INT16_MAX);

  static MIXEDQ_INLINE Ints dot(Ints sum, Ints weights, const int8_t* x) {
    return dot_bytes(sum, weights, broadcast(load<int32_t>(x)));
  }

  static MIXEDQ_INLINE Ints widened(Ints total, Ints sum) { return dot_words(total, broadcast(0x10001), sum); }

  static void pack(const InputRow& row, const Stretch<int8_t> to) {
    const Floats scale = broadcast(row.int8_scale);
    Ints by_lane[kLanes];
    for (int i = to.count; i < kLanes; ++i) by_lane[i] = Ints{};
    for (int i = 0; i < to.count; ++i) {
      Floats values[kSegmentCols / kLanes];
      row.read(to.segments[i], values);
      int8_t* operands = to.operands(i);
      Ints sum{};
      for (const Floats *value = values, *end = value + to.segments[i].width / kLanes; value < end; ++value) {
        const Ints whole = clamped(rounded(*value / scale), INT8_MAX);
        store(operands, to_bytes(whole));
        operands += kLanes, sum += whole;
      }
      by_lane[i] = sum;
    }
    const Ints sums = sum_of_each(by_lane);
    for (int i = 0; i < to.count; ++i) to.note(i) = {row.int8_scale, sums[i]};
  }
};

}  // namespace
}  // namespace mixedq
