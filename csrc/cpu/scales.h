// The scales and zero points of a panel's rows, one group at a time.
#pragma once

#include "plan.h"
#include "prefetch.h"

namespace mixedq {
namespace {

// Code `index` of `count`, packed in planes of 4, 2 and 1 bits as numerics packs them.
inline int32_t packed_code(const uint8_t* packed, int64_t count, int64_t bits, int64_t index) {
  if (bits == 8) return packed[index];
  int32_t code = 0;
  for (int width = 4, shift = 0; width; shift += bits & width, width /= 2) {
    if (!(bits & width)) continue;
    const uint8_t byte = packed[ceil_div(count, 8) * shift + index * width / 8];
    code |= ((byte >> (index * width % 8)) & ((1 << width) - 1)) << shift;
  }
  return code;
}

// One plane of the packed codes of a panel's rows.
template <int kWidth>
MIXEDQ_INLINE Ints plane_of(const uint8_t* plane, int vector) {
  Uints words, shifts;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int bit = (vector * kLanes + lane) * kWidth;
    words[lane] = load<uint32_t>(plane + bit / 32 * 4);
    shifts[lane] = bit % 32;
  }
  return Ints((words >> shifts) & ((1 << kWidth) - 1));
}

struct GroupScales {
  Floats scales[kPanelVectors];
  Ints zeros[kPanelVectors];
};

class PanelScales {
 public:
  PanelScales(const Weight& weight, int64_t expert, int64_t panel)
      : weight_(weight),
        by_row_dtype_(weight.block_rows == 1 ? int64_t{weight.scale_dtype} : kTallBlocks),
        num_groups_(ceil_div(weight.cols, weight.block_cols)),
        first_row_(panel * kPanelRows) {
    const bool is_by_row = weight.block_rows == 1;
    num_block_rows_ = is_by_row ? round_up(weight.rows, kPanelRows) : ceil_div(weight.rows, weight.block_rows);
    const int64_t rows_before = is_by_row ? first_row_ : 0;
    scales_ = weight.scales + (expert * num_block_rows_ + rows_before) * num_groups_ * size_of(weight.scale_dtype);
    const int64_t zeros_before = expert * packed_bytes(num_block_rows_, weight.bits) + rows_before * weight.bits / 8;
    zeros_ = weight.zeros ? weight.zeros + zeros_before * num_groups_ : nullptr;
    if (is_by_row) return;
    block_row_ = first_row_ / weight.block_rows;
    is_in_one_block_ = smaller(first_row_ + kPanelRows, weight.rows) <= (block_row_ + 1) * weight.block_rows;
  }

  template <int kBits>
  MIXEDQ_INLINE void read(int64_t group, GroupScales& to) const {
    read_scales(group, to);
    if (zeros_) read_zeros<kBits>(group, to);
  }

  MIXEDQ_INLINE void read_scales(int64_t group, GroupScales& to) const {
    const auto each = [&](int size, auto decode) MIXEDQ_LAMBDA {
      const uint8_t* from = scales_ + group * kPanelRows * size;
      prefetch(from);
      MIXEDQ_EACH(vector, kPanelVectors) {
        to.scales[vector] = decode(from + vector * kLanes * size);
      }
    };
    if (__builtin_expect(by_row_dtype_ == kBfloat16, true)) {
      each(2, [](const uint8_t* from) MIXEDQ_LAMBDA { return load_bfloat16(from); });
    } else if (by_row_dtype_ == kUe8m0) {
      each(1, [](const uint8_t* from) MIXEDQ_LAMBDA { return Floats(load_bytes(from) << 23); });
    } else if (by_row_dtype_ == kE4m3) {
      each(1, [](const uint8_t* from) MIXEDQ_LAMBDA { return from_e4m3(load_bytes(from)); });
    } else if (by_row_dtype_ == kFloat16) {
      each(2, [](const uint8_t* from) MIXEDQ_LAMBDA { return from_halves(load<LaneWords>(from)); });
    } else if (by_row_dtype_ == kFloat32) {
      each(4, [](const uint8_t* from) MIXEDQ_LAMBDA { return load<Floats>(from); });
    } else if (is_in_one_block_ && weight_.scale_dtype == kFloat32) {
      const Floats scale = broadcast(load<float>(scales_ + (block_row_ * num_groups_ + group) * 4));
      MIXEDQ_EACH(vector, kPanelVectors) {
        to.scales[vector] = scale;
      }
    } else {
      read_blocks(to.scales, [this, group](int64_t block_row) {
        return scale_at(scales_, block_row * num_groups_ + group, weight_.scale_dtype);
      });
    }
  }

  // The weight must have zero points.
  template <int kBits>
  MIXEDQ_INLINE void read_zeros(int64_t group, GroupScales& to) const {
    if (__builtin_expect(by_row_dtype_ == kTallBlocks, false)) return read_block_zeros(group, to.zeros);
    const uint8_t* packed = zeros_ + group * kBits * kPanelRows / 8;
    prefetch(packed);
    MIXEDQ_EACH(vector, kPanelVectors) {
      Ints zeros{};
      if constexpr (kBits == 8) zeros = load_bytes(packed + vector * kLanes);
      if constexpr ((kBits & 4) != 0) zeros = plane_of<4>(packed, vector);
      if constexpr ((kBits & 2) != 0)
        zeros |= plane_of<2>(packed + (kBits & 4) * kPanelRows / 8, vector) << (kBits & 4);
      if constexpr ((kBits & 1) != 0)
        zeros |= plane_of<1>(packed + (kBits & 6) * kPanelRows / 8, vector) << (kBits & 6);
      to.zeros[vector] = zeros;
    }
  }

 private:
  static MIXEDQ_INLINE Floats from_e4m3(Ints codes) {
    return Floats(Uints(Ints(Uints(codes) << 24) >> 4) & 0x87F00000) * 0x1p120f;
  }

  MIXEDQ_INLINE void read_block_zeros(int64_t group, Ints* to) const {
    read_blocks(to, [this, group](int64_t block_row) {
      const int64_t bits = weight_.bits;
      return packed_code(zeros_ + group * packed_bytes(num_block_rows_, bits), num_block_rows_, bits, block_row);
    });
  }

  // The copy lets `to` stay in registers, which it could not if its address were passed to a call.
  template <class Vector, class OfBlock>
  MIXEDQ_INLINE void read_blocks(Vector* to, OfBlock of_block) const {
    Vector read[kPanelVectors];
    spread_over_rows(read, of_block);
    MIXEDQ_EACH(vector, kPanelVectors) {
      to[vector] = read[vector];
    }
  }

  template <class Vector, class OfBlock>
  __attribute__((noinline)) void spread_over_rows(Vector* to, OfBlock of_block) const {
    if (is_in_one_block_) {
      const Vector all = broadcast(of_block(block_row_));
      for (int vector = 0; vector < kPanelVectors; ++vector) to[vector] = all;
      return;
    }
    for (int row = 0; row < kPanelRows; ++row) {
      to[row / kLanes][row % kLanes] = of_block(smaller(first_row_ + row, weight_.rows - 1) / weight_.block_rows);
    }
  }

  static constexpr int64_t kTallBlocks = -1;

  const Weight& weight_;
  const int64_t by_row_dtype_;  // the scales' `Dtype` if each row has its own
  const int64_t num_groups_, first_row_;
  int64_t num_block_rows_, block_row_ = 0;
  bool is_in_one_block_ = false;
  const uint8_t* scales_;
  const uint8_t* zeros_;
};

}  // namespace
}  // namespace mixedq
