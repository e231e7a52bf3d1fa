// From codes to what an arithmetic multiplies. A decoder has:
//
//   Arithmetic, kBits
//   kZero    the decoded integer that stands for zero, where there are no zero points
//   kGain    what makes up for values that are left scaled
//   decode   for one step of a unit, calls `use(col, vector, weights)`: `weights` multiplies the operands at `col`
//            of the step, for that vector of the panel's rows
#pragma once

#include "arithmetic.h"

namespace mixedq {
namespace {

// Where a step's codes are in a unit. Once the loops are unrolled, all of this is constant.
template <int kBits>
struct Field {
  static constexpr int kMask = (1 << kBits) - 1;
  const int step;

  // A code in each byte.
  MIXEDQ_INLINE Words bytes(const uint8_t* unit) const {
    Words codes{};
    MIXEDQ_EACH(bit, 8 % kBits ? kBits : 1) {
      const Piece piece = piece_at(kBits, step, bit);
      if (!piece.width) continue;
      const Words line = load<Words>(unit + piece.line * kLineBytes);
      const int shift = piece.shift - bit;
      const uint16_t mask = (((1 << piece.width) - 1) << piece.shift) * 0x101, shifted_mask = mask >> shift;
      // Masking first needs fewer constants. But AVX-512 has registers to spare, and masks and merges in one step.
      codes |= kVectorBytes == 64 ? (line >> shift) & shifted_mask : (line & mask) >> shift;
    }
    return codes;
  }

  // The codes of the even or of the odd bytes, one in each word.
  MIXEDQ_INLINE Words words(const uint8_t* unit, int odd) const {
    const Piece piece = piece_at(kBits, step, 0);
    if (piece.width < kBits) return odd ? bytes(unit) >> 8 : bytes(unit) & 0xFF;
    const Words shifted = load<Words>(unit + piece.line * kLineBytes) >> (piece.shift + 8 * odd);
    return odd && piece.shift + kBits == 8 ? shifted : shifted & uint16_t{kMask};
  }
};

template <class Arithmetic_, int kBits_>
struct IntegerDecoder {
  using Arithmetic = Arithmetic_;
  static constexpr int kBits = kBits_, kZero = 1 << (kBits - 1), kLargest = (1 << kBits) - 1;
  static constexpr float kGain = 1;

  static MIXEDQ_INLINE Words bytes(const uint8_t* codes, int step) { return Field<kBits>{step}.bytes(codes); }

  template <class Use>
  static MIXEDQ_INLINE void decode(const uint8_t* unit, int step, Use use) {
    MIXEDQ_EACH(vector, kPanelVectors) {
      const uint8_t* codes = unit + vector * kVectorBytes;
      if constexpr (sizeof(typename Arithmetic::Operand) == 1) {
        use(0, vector, Ints(bytes(codes, step)));
      } else {
        use(0, vector, Ints(Field<kBits>{step}.words(codes, 0)));
        use(2, vector, Ints(Field<kBits>{step}.words(codes, 1)));
      }
    }
  }
};

template <class Arithmetic_>
struct Fp4Decoder {
  using Arithmetic = Arithmetic_;
  static constexpr int kBits = 4, kZero = 12, kLargest = 24;
  static constexpr float kGain = 0.5f;
  static constexpr uint8_t kTwiceTheValuePlusZero[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  static MIXEDQ_INLINE Words bytes(const uint8_t* codes, int step) {
    return look_up(kTwiceTheValuePlusZero, Field<4>{step}.bytes(codes));
  }

  template <class Use>
  static MIXEDQ_INLINE void decode(const uint8_t* unit, int step, Use use) {
    MIXEDQ_EACH(vector, kPanelVectors) {
      const Words values = bytes(unit + vector * kVectorBytes, step);
      if constexpr (sizeof(typename Arithmetic::Operand) == 1) {
        use(0, vector, Ints(values));
      } else {
        use(0, vector, Ints(values & 0xFF));
        use(2, vector, Ints(values >> 8));
      }
    }
  }
};

// Laid into a float16's fields, a code is exact, subnormals too, and off by a fixed power of two.
template <int kBits_, int kExponentBits>
struct FloatDecoder {
  using Arithmetic = FloatArithmetic;
  static constexpr int kBits = kBits_, kZero = 0, kGap = 5 - kExponentBits;
  static constexpr float kGain = 1 << (16 - (1 << (kExponentBits - 1)));
  static constexpr uint16_t kFields = 0x8000 | ((1 << (kBits - 1)) - 1) << (16 - kBits - kGap);

  template <class Use>
  static MIXEDQ_INLINE void decode(const uint8_t* unit, int step, Use use) {
    MIXEDQ_EACH(part, kPanelVectors) {
      const Words codes = Field<kBits>{step}.bytes(unit + part * kVectorBytes);
      MIXEDQ_EACH(odd, 2) {
        const Words leading = codes << (16 - kBits - 8 * odd);
        const int col = 2 * part / kPanelVectors * 2 + odd, vector = 2 * part % kPanelVectors;
        Floats low, high;
        from_halves(Words(SignedWords(leading) >> kGap) & kFields, low, high);
        use(col, vector, low);
        use(col, vector + 1, high);
      }
    }
  }
};

}  // namespace
}  // namespace mixedq
