// Eight codes at a time, between one a byte and the planes of 4, 2 and 1 bits that numerics packs a row into.
#pragma once

#include "convert.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the cpu kernels need a little-endian machine");

namespace mixedq {
namespace {

// `bits` ones at the bottom of each field of `field_bits`.
constexpr uint64_t low_ones(int bits, int field_bits) {
  return field_bits == 64 ? (uint64_t{1} << bits) - 1
                          : ~uint64_t{0} / ((uint64_t{1} << field_bits) - 1) * ((1 << bits) - 1);
}

template <int kWidth>
MIXEDQ_INLINE uint64_t read_plane(const uint8_t* from) {
  uint64_t codes = 0;
  std::memcpy(&codes, from, kWidth);
  codes = (codes | codes << (32 - 4 * kWidth)) & low_ones(4 * kWidth, 32);
  codes = (codes | codes << (16 - 2 * kWidth)) & low_ones(2 * kWidth, 16);
  return (codes | codes << (8 - kWidth)) & low_ones(kWidth, 8);
}

template <int kWidth>
MIXEDQ_INLINE void write_plane(uint8_t* to, uint64_t codes) {
  codes &= low_ones(kWidth, 8);
  codes = (codes | codes >> (8 - kWidth)) & low_ones(2 * kWidth, 16);
  codes = (codes | codes >> (16 - 2 * kWidth)) & low_ones(4 * kWidth, 32);
  codes |= codes >> (32 - 4 * kWidth);
  std::memcpy(to, &codes, kWidth);
}

// A packed row of `cols` codes. An octet past its end reads as zeros, and is not written.
template <int kBits>
struct PackedRow {
  uint8_t* bytes;
  int64_t cols;

  MIXEDQ_INLINE uint64_t read(int64_t octet) const {
    const int64_t left = cols - 8 * octet, octets = (cols + 7) >> 3;
    uint64_t codes = 0;
    if (left <= 0) return 0;
    if (kBits == 8 && left >= 8) return load<uint64_t>(bytes + 8 * octet);
    if constexpr (kBits == 8) std::memcpy(&codes, bytes + 8 * octet, left);
    if constexpr ((kBits & 4) != 0) codes = read_plane<4>(bytes + 4 * octet);
    if constexpr ((kBits & 2) != 0) codes |= read_plane<2>(bytes + octets * (kBits & 4) + 2 * octet) << (kBits & 4);
    if constexpr ((kBits & 1) != 0) codes |= read_plane<1>(bytes + octets * (kBits & 6) + octet) << (kBits & 6);
    return codes;
  }

  MIXEDQ_INLINE void write(int64_t octet, uint64_t codes) const {
    const int64_t left = cols - 8 * octet, octets = (cols + 7) >> 3;
    if (left <= 0) return;
    if (kBits == 8 && left >= 8) return store(bytes + 8 * octet, codes);
    if constexpr (kBits == 8) std::memcpy(bytes + 8 * octet, &codes, left);
    if constexpr ((kBits & 4) != 0) write_plane<4>(bytes + 4 * octet, codes);
    if constexpr ((kBits & 2) != 0) write_plane<2>(bytes + octets * (kBits & 4) + 2 * octet, codes >> (kBits & 4));
    if constexpr ((kBits & 1) != 0) write_plane<1>(bytes + octets * (kBits & 6) + octet, codes >> (kBits & 6));
  }
};

template <int kBits>
struct Width {
  static constexpr int value = kBits;
};

// Call `body` with a width of 2 to 8 bits as a constant.
template <int kBits = 8, class Body>
Status with_width(int64_t bits, Body body) {
  if constexpr (kBits > 2) {
    if (bits < kBits) return with_width<kBits - 1>(bits, body);
  }
  return body(Width<kBits>{});
}

}  // namespace
}  // namespace mixedq
