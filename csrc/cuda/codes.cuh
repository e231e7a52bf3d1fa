// Integer and FP4 codes in lane order, and how they become 16-bit numbers. kernels/cuda/layout.py writes this layout.
//
// A weight is padded to tiles of 32 rows and steps of 128 columns. For B bits, it is held as
//
//   codes    [tiles, steps, B, 32 lanes, 4 rows]   32-bit words, so that each load of a warp is 512 consecutive bytes
//   scales   [tiles, groups, 32 rows]              in their stored type
//   zeros    [tiles, groups, B]                    words, which are one stream of the 32 rows' zero points
//
// A lane's B words of one row hold its 32 codes, as 16 pairs of neighbouring columns. A pair lies at the same bits of
// a word's two halves, so one shift and one mask take it out. Each half holds 16 / B whole codes. The bits left at the
// top of the B words, read in order, make the other pairs. With 5 bits:
//
//   bit of a half     15        10..14     5..9      0..4
//   word j          | 15, bit j | 3j + 2 | 3j + 1 |  3j  |      the number of the pair
#pragma once

#include "step.cuh"

namespace mixedq {

constexpr int kLaneOrderRows = kWarpLanes;
constexpr int kLanePairs = kLanePieces * kPieceCols / 2;

// A pair's two codes in the low bits of a word's halves, or'ed with `rest`. `pair` must be a constant once unrolled.
template <int kBits>
__device__ __forceinline__ uint32_t pair_of_codes(const uint32_t (&words)[kBits], int pair, uint32_t rest) {
  constexpr int kWhole = 16 / kBits, kSpare = 16 % kBits;
  const auto mask = [](int width, int shift) { return (((1u << width) - 1) << shift) * kBothHalves; };
  if (pair < kWhole * kBits) return and_or(words[pair / kWhole] >> pair % kWhole * kBits, mask(kBits, 0), rest);
  const int first = (pair - kWhole * kBits) * kBits;
#pragma unroll
  for (int word = 0; word < kBits; ++word) {
    // Among all the spare bits, those that both this word and this pair have.
    const int from = max(first, word * kSpare), to = min(first + kBits, (word + 1) * kSpare);
    if (from < to)
      rest = and_or(words[word] >> (kWhole * kBits + first - word * kSpare), mask(to - from, from - first), rest);
  }
  return rest;
}

// A lane's scales and zero points for one step, as they were copied from memory.
struct RawScales {
  uint2 first, second;  // 8 or 16 bytes of integers' scales; or in `first`, four of FP4's for each piece
  uint32_t zeros;       // the lane's four rows', from bit 0
};

__device__ __forceinline__ uint32_t half_twice(uint32_t word, int half) {
  return __byte_perm(word, 0, half ? 0x3232 : 0x1010);
}

// In each of the types below, `Decoder` turns a lane's codes into weights, which are `gain()` times too small.

template <int kWidth>
struct Integers {
  static constexpr int kBits = kWidth;
  static constexpr bool kIsInteger = true;

  // The codes less the zero point, exactly.
  static __device__ __forceinline__ float2 values(const uint32_t (&words)[kBits], int pair, uint32_t zero) {
    constexpr uint32_t kTwoTo23 = 0x4B000000u;
    const uint32_t codes = pair_of_codes(words, pair, 0);
    const float offset = __uint_as_float(kTwoTo23 | zero);
    return {__uint_as_float(kTwoTo23 | (codes & 0xFFFF)) - offset, __uint_as_float(kTwoTo23 | codes >> 16) - offset};
  }

  template <class Math>
  class Decoder {
   public:
    static __device__ __forceinline__ float gain() { return 1.0f; }

    __device__ __forceinline__ Decoder(const RawScales& raw, Dtype scale_dtype) {
      uint2 scales = raw.first;
      if (scale_dtype != Math::kDtype) {
        constexpr Dtype kOther = Math::kDtype == kBfloat16 ? kFloat16 : kBfloat16;
        const auto converted = [&](uint32_t halves, uint2 floats) {
          float2 two = {__uint_as_float(floats.x), __uint_as_float(floats.y)};
          if (scale_dtype == kOther) two = {widen(halves, kOther), widen(halves >> 16, kOther)};
          return Math::from_float(two.x) | Math::from_float(two.y) << 16;
        };
        scales = {converted(raw.first.x, raw.first), converted(raw.first.y, raw.second)};
      }
#pragma unroll
      for (int row = 0; row < kRunRows; ++row) {
        scales_[row] = half_twice(row < 2 ? scales.x : scales.y, row % 2);
        const uint32_t zero = raw.zeros >> row * kBits & ((1u << kBits) - 1);
        offsets_[row] = kFits ? zero * kBothHalves + (kUnit | kSigns) : less_128(zero * kBothHalves) ^ kSigns;
      }
    }

    // The subtraction is exact, so a weight is rounded once.
    __device__ __forceinline__ uint32_t weights(const uint32_t (&words)[kBits], int row, int pair) const {
      const uint32_t lifted =
          kFits ? pair_of_codes(words, pair, kUnit) : less_128(words[pair / 2 % kBits] >> pair % 2 * 8);
      return Math::multiply(Math::add(lifted, offsets_[row]), scales_[row]);
    }

   private:
    // Placed in the mantissa of this power of two, a code is added to it.
    static constexpr uint32_t kUnit = power_pair<Math>(Math::kMantissaBits), kSigns = 0x8000 * kBothHalves;
    static constexpr bool kFits = kBits <= Math::kMantissaBits;

    // bf16 has room for only seven bits. The eighth chooses between subtracting 128 and 256.
    static __device__ __forceinline__ uint32_t less_128(uint32_t codes) {
      return Math::add(and_or(codes, 0x7F * kBothHalves, kUnit),
                       and_or<true>(codes, 0x80 * kBothHalves, kUnit | kSigns));
    }

    uint32_t scales_[kRunRows], offsets_[kRunRows];
  };
};

// FP4 with a ue8m0 scale for 32 columns, or an e4m3 one for 16.
template <Element kElement>
struct Fp4 {
  static constexpr int kBits = 4;
  static constexpr bool kIsInteger = false;

  // The sign goes to the top of a 16-bit float, and the rest astride the lowest bit of its exponent. So the values,
  // subnormal ones included, are 2^(bias - 1) too small.
  template <class Math>
  static __device__ __forceinline__ uint32_t shrunk(const uint32_t (&words)[kBits], int pair) {
    const uint32_t word = words[pair / 4];
    if constexpr (Math::kDtype == kBfloat16) {
      // Here the two shifted copies of a code do not overlap, so one multiplication makes both.
      const int place = pair % 2 * 4;
      const uint32_t codes = word >> pair % 4 / 2 * 8 & (0xF << place) * kBothHalves;
      return codes * ((1 << 12 | 1 << 6) >> place) & 0x81C0 * kBothHalves;
    }
    const int place = pair % 4 * 4, left = Math::kMantissaBits - 1 - place;
    const uint32_t magnitudes =
        (left < 0 ? word >> -left : word << left) & (7 << (Math::kMantissaBits - 1)) * kBothHalves;
    return and_or(word << (12 - place), 0x8000 * kBothHalves, magnitudes);
  }

  static __device__ __forceinline__ float2 values(const uint32_t (&words)[kBits], int pair, uint32_t) {
    const uint32_t halves = shrunk<Fp16>(words, pair);
    const float deficit = power_of_two(Fp16::kBias - 1);
    return {Fp16::to_float(halves) * deficit, Fp16::to_float(halves >> 16) * deficit};
  }

  static __device__ __forceinline__ float scale_from(uint32_t byte) {
    if constexpr (kElement == kMxfp4) return __uint_as_float(byte << 23);
    return Fp16::to_float(Fp16::decode<0>(byte)) * Fp16::kGain;
  }

  template <class Math>
  class Decoder {
   public:
    static __device__ __forceinline__ float gain() { return power_of_two(kIsTwoStep ? 0 : kDeficit - kLift); }

    __device__ __forceinline__ Decoder(const RawScales& raw, Dtype) {
#pragma unroll
      for (int piece = 0; piece < kLanePieces; ++piece) {
#pragma unroll
        for (int row = 0; row < kRunRows; ++row) {
          if constexpr (kElement == kMxfp4) {
            const float scale = scale_from(raw.first.x >> 8 * row & 0xFF) * power_of_two(kIsTwoStep ? 0 : kLift);
            scales_[piece][row] = half_twice(Math::from_float(scale), 0);
          } else {
            const uint32_t bytes = piece ? raw.first.y : raw.first.x;
            const uint32_t two = row < 2 ? Math::template decode<0>(bytes) : Math::template decode<1>(bytes);
            constexpr int kDecodedDeficit = Math::kGain == 1.0f ? 0 : 8;
            scales_[piece][row] = half_twice(Math::multiply(two, power_pair<Math>(kLift + kDecodedDeficit)), row % 2);
          }
        }
      }
    }

    __device__ __forceinline__ uint32_t weights(const uint32_t (&words)[kBits], int row, int pair) const {
      uint32_t values = shrunk<Math>(words, pair);
      if constexpr (kIsTwoStep) values = Math::multiply(values, power_pair<Math>(kDeficit));
      return Math::multiply(values, scales_[pair / (kLanePairs / kLanePieces)][row]);
    }

   private:
    // The scales make up for as much of the deficit as their range allows, which saves a multiplication for each pair.
    // bf16 is left with scales up to 2^27, and fp16 with all of e4m3's. fp16 has no range to spare for ue8m0's.
    static constexpr int kDeficit = Math::kBias - 1, kLift = Math::kDtype == kBfloat16 ? 100 : 7;
    static constexpr bool kIsTwoStep = Math::kDtype == kFloat16 && kElement == kMxfp4;

    uint32_t scales_[kLanePieces][kRunRows];
  };
};

__host__ __device__ constexpr int bits_of(Element element) { return element == kE4m3 ? 8 : element > 8 ? 4 : element; }

// Calls `body` with a tag of the codes' type. All the threads of a block take the same branch.
template <class Body>
__device__ __forceinline__ auto with_codes(Element element, Body body) {
  switch (int(element)) {
    case 2: return body(Tag<Integers<2>>());
    case 3: return body(Tag<Integers<3>>());
    case 4: return body(Tag<Integers<4>>());
    case 5: return body(Tag<Integers<5>>());
    case 6: return body(Tag<Integers<6>>());
    case 7: return body(Tag<Integers<7>>());
    case 8: return body(Tag<Integers<8>>());
    case kMxfp4: return body(Tag<Fp4<kMxfp4>>());
    default: return body(Tag<Fp4<kNvfp4>>());
  }
}

__host__ __device__ constexpr int bytes_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

__device__ __forceinline__ float scale_at(const Part& part, int64_t index) {
  if (part.scale_dtype == kFloat32) return __ldg(reinterpret_cast<const float*>(part.scales) + index);
  return widen(__ldg(reinterpret_cast<const uint16_t*>(part.scales) + index), part.scale_dtype);
}

// The scale that covers a whole row, which is applied in fp32: a channel's or a tensor's, or NVFP4's global one.
__device__ __forceinline__ float whole_row_scale(const Part& part, int stack_index, int row) {
  row = min(row, part.n - 1);
  if (part.global_scales) return __ldg(part.global_scales + (int64_t{stack_index} * part.n + row) / part.global_rows);
  if (part.group_shift != kWholeRow) return 1.0f;
  return scale_at(part, int64_t{stack_index} * ceil_div(part.n, part.block_rows) + row / part.block_rows);
}

}  // namespace mixedq
