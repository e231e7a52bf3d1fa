// Rounding to nearest, bit for bit as numerics/quantizer.py does it, in one pass over the weight.
//
// The result is in numerics' layout too, except that the zero points are left one a byte, in the shape of the scales.
#pragma once

#include "plan.h"
#include "planes.h"
#include "threads.h"

namespace mixedq {
namespace {

constexpr int64_t kQuantizerTaskValues = 1 << 15;

// A narrow floating-point type.
struct FloatType {
  int bits, mantissa_bits, bias;
  float largest;

  FloatType(int bits, int exponent_bits)
      : bits(bits), mantissa_bits(bits - 1 - exponent_bits), bias((1 << (exponent_bits - 1)) - 1) {
    const int special_codes = bits < 8 ? 0 : exponent_bits == 4 ? 1 : 4;
    largest = float_value((1 << (bits - 1)) - 1 - special_codes, bits, exponent_bits);
  }

  // Added to a power of two whose last bit is worth one step, a magnitude is rounded by the hardware.
  MIXEDQ_INLINE Ints encode(Floats values) const {
    const Ints magnitudes = minimum(magnitude_bits(values), Ints(broadcast(largest)));
    const Ints exponents = maximum(magnitudes >> 23, broadcast(128 - bias));
    const Ints anchors = (exponents + (23 - mantissa_bits)) << 23;
    const Ints steps = Ints(Floats(magnitudes) + Floats(anchors)) - anchors;
    return (((exponents - (128 - bias)) << mantissa_bits) + steps) | Ints(Uints(values) >> 31) << (bits - 1);
  }
};

class Quantizer {
 public:
  Quantizer(const Weight& weight, const Source& source)
      : weight_(weight),
        source_(source),
        num_groups_(ceil_div(weight.cols, weight.block_cols)),
        type_(weight.exponent_bits ? FloatType(weight.bits, weight.exponent_bits) : FloatType(8, 4)) {}

  Status run(const Runtime& runtime) {
    const int64_t num_bands = ceil_div(weight_.rows, band_rows());
    const int64_t grain = ceil_div(kQuantizerTaskValues, band_rows() * weight_.cols);
    const Status status = for_each_item(runtime, num_bands, grain, [&](int64_t band) {
      if (const Status failure = quantize_band(band * band_rows()))
        __atomic_store_n(&failure_, failure, __ATOMIC_RELAXED);
    });
    return status ? status : Status(failure_);
  }

 private:
  // Whole blocks, and enough rows to be worth the buffers.
  int64_t band_rows() const { return round_up(16, smaller(weight_.block_rows, weight_.rows)); }

  Status quantize_band(int64_t first_row) const {
    const int64_t padded_cols = round_up(weight_.cols, 8) + kLanes, padded_groups = round_up(num_groups_, kLanes);
    const Buffer<float> values(padded_cols), divisors(padded_groups);
    const Buffer<Ints> below(padded_groups), above(padded_groups);
    const Buffer<int32_t> zeros(padded_groups);
    const Buffer<uint8_t> codes(padded_cols);
    if (!values.items || !divisors.items || !below.items || !above.items || !zeros.items || !codes.items)
      return kOutOfMemory;
    std::memset(values.items, 0, padded_cols * sizeof(float));
    for (int64_t group = num_groups_; group < padded_groups; ++group) below[group] = above[group] = Ints{};
    const int64_t last_row = smaller(weight_.rows, first_row + band_rows());
    for (int64_t top = first_row; top < last_row; top += weight_.block_rows) {
      const int64_t bottom = smaller(last_row, top + weight_.block_rows);
      for (int64_t row = top; row < bottom; ++row) {
        read(row, values.items);
        weight_.zeros ? widen_ranges<true>(values.items, row == top, below.items, above.items)
                      : widen_ranges<false>(values.items, row == top, below.items, above.items);
      }
      for (int64_t group = 0; group < num_groups_; group += kLanes) {
        const Ints lows = weight_.zeros ? largest_of_each(&below[group]) : Ints{};
        const Ints highs = largest_of_each(&above[group]);
        if (largest_lane(maximum(lows, highs)) >= kInfinityBits) return kNotFinite;
        choose_scales(top / weight_.block_rows, group, Floats(lows), Floats(highs), &divisors[group], &zeros[group]);
      }
      for (int64_t row = top; row < bottom; ++row) {
        if (bottom - top > 1) read(row, values.items);
        // The next row that will be read from memory arrives while this one is rounded.
        const int64_t ahead = smaller(weight_.rows - 1, row + bottom - top) * source_.stride;
        const uint8_t* next = static_cast<const uint8_t*>(source_.values) + ahead * size_of(source_.dtype);
        encode(values.items, divisors.items, zeros.items, codes.items, next);
        pack(row, codes.items);
      }
    }
    return kOk;
  }

  void read(int64_t row, float* values) const {
    widen(source_.values, row * source_.stride, source_.dtype, weight_.cols, values);
  }

  // The bits of the largest magnitudes below zero and above it, by lane. With no zero points, all count as above.
  template <bool kBothSides>
  void widen_ranges(const float* values, bool is_first_row, Ints* below, Ints* above) const {
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    const int64_t cols = weight_.cols, width = weight_.block_cols, num_groups = num_groups_;
    for (int64_t group = 0, col = 0; group < num_groups; ++group) {
      const int64_t end = smaller(cols, col + width);
      Ints lows = is_first_row || !kBothSides ? Ints{} : below[group], highs = is_first_row ? Ints{} : above[group];
      const auto take = [&](Ints bits) MIXEDQ_LAMBDA {
        highs = maximum(highs, kBothSides ? bits : bits & INT32_MAX);
        if constexpr (kBothSides) lows = maximum(lows, bits ^ INT32_MIN);
      };
      for (; col + kLanes <= end; col += kLanes) take(load<Ints>(values + col));
      if (col < end) take(load<Ints>(values + col) & (lanes < int32_t(end - col)));
      above[group] = highs;
      if constexpr (kBothSides) below[group] = lows;
      col = end;
    }
  }

  void choose_scales(int64_t block_row, int64_t group, Floats below, Floats above, float* divisors,
                     int32_t* zeros) const {
    const int32_t top_code = (1 << weight_.bits) - 1;
    Floats scales = weight_.zeros ? above / float(top_code) + below / float(top_code) : above / float(source_.top);
    if (weight_.global_scales) scales /= *weight_.global_scales;
    const Ints floored = maximum(Ints(scales), broadcast(1 << 23));
    Ints stored = floored;
    if (weight_.scale_dtype == kBfloat16) stored = (floored + 0x7FFF + ((floored >> 16) & 1)) >> 16;
    if (weight_.scale_dtype == kUe8m0) stored = minimum((floored + 0x7FFFFF) >> 23, broadcast(254));
    if (weight_.scale_dtype == kE4m3) {
      stored = FloatType(8, 4).encode(scales);
      scales = from_halves(to_words(stored << 7)) * 256 * *weight_.global_scales;
    } else {
      scales = Floats(stored << (weight_.scale_dtype == kBfloat16 ? 16 : weight_.scale_dtype == kUe8m0 ? 23 : 0));
    }
    // An e4m3 scale can round to zero; its block is then all zeros.
    store(divisors, scales > 0 ? scales : broadcast(__builtin_inff()));
    store(zeros, weight_.zeros ? minimum(rounded(below / scales), broadcast(top_code)) : broadcast(top_code / 2 + 1));

    const int64_t index = block_row * num_groups_ + group, count = smaller(kLanes, num_groups_ - group);
    const int64_t size = size_of(weight_.scale_dtype);
    for (int lane = 0; lane < count; ++lane) {
      uint8_t* to = weight_.scales + (index + lane) * size;
      size == 4   ? store(to, int32_t{stored[lane]})
      : size == 2 ? store(to, uint16_t(stored[lane]))
                  : store(to, uint8_t(stored[lane]));
      if (weight_.zeros) weight_.zeros[index + lane] = zeros[lane];
    }
  }

  // A group's last vector may run into the next group, whose own codes then replace it.
  void encode(const float* values, const float* divisors, const int32_t* zeros, uint8_t* codes,
              const uint8_t* next) const {
    const FloatType type = type_;
    const Ints top_code = broadcast((1 << weight_.bits) - 1);
    const int64_t cols = weight_.cols, width = weight_.block_cols, value_bytes = size_of(source_.dtype);
    const auto each = [&](auto code_of) MIXEDQ_LAMBDA {
      for (int64_t group = 0; group * width < cols; ++group) {
        const Floats divisor = broadcast(divisors[group]);
        const Ints zero = broadcast(zeros[group]);
        for (int64_t col = group * width, end = smaller(cols, col + width); col < end; col += kLanes) {
          __builtin_prefetch(next + col * value_bytes, 0, 2);
          // `to_bytes` takes signed values.
          store(codes + col, to_bytes(code_of(load<Floats>(values + col) / divisor, zero) - 128) ^ INT8_MIN);
        }
      }
    };
    if (weight_.exponent_bits) {
      each([&](Floats scaled, Ints) MIXEDQ_LAMBDA { return type.encode(scaled); });
    } else {
      each([&](Floats scaled, Ints zero) MIXEDQ_LAMBDA {
        return minimum(maximum(Ints(Uints(rounded(scaled)) + Uints(zero)), Ints{}), top_code);
      });
    }
    std::memset(codes + cols, 0, round_up(cols, 8) - cols);
  }

  void pack(int64_t row, const uint8_t* __restrict codes) const {
    if (weight_.bits == 8) {
      std::memcpy(weight_.codes + row * weight_.cols, codes, weight_.cols);
      return;
    }
    if (weight_.bits == 4) {
      const int64_t count = packed_bytes(weight_.cols, 4);
      uint8_t* __restrict to = weight_.codes + row * count;
      for (int64_t i = 0; i < count; ++i) to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
      return;
    }
    with_width(weight_.bits, [&](auto bits) {
      const PackedRow<bits.value> to{weight_.codes + row * packed_bytes(weight_.cols, bits.value), weight_.cols};
      for (int64_t octet = 0; 8 * octet < to.cols; ++octet) to.write(octet, load<uint64_t>(codes + 8 * octet));
      return kOk;
    });
  }

  const Weight& weight_;
  const Source& source_;
  const int64_t num_groups_;
  const FloatType type_;
  int32_t failure_ = kOk;
};

}  // namespace
}  // namespace mixedq
