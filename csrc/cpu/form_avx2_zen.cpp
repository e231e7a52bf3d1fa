// AVX2 on AMD's Zen, which multiplies subnormal numbers at full speed but converts float16 slowly.
// It is right on any CPU with AVX2. It differs only for FP6 and FP8 weights.
#include "isa_avx2.h"

#include "gemm.h"
#include "gemv.h"

namespace mixedq {
namespace {

// The weights are left about 2^kLift too small, so x is raised by that, or by as much as a segment's largest allows.
struct LiftedArithmetic : FloatArithmetic {
  static constexpr bool kScalesInput = true;
  static constexpr int kLift = 120;

  static void pack(const InputRow& row, const Stretch<float> to) {
    for (int i = 0; i < to.count; ++i) {
      const int64_t width = to.segments[i].width;
      Floats* values = reinterpret_cast<Floats*>(to.operands(i));
      row.read(to.segments[i], values);
      const int32_t lift = smaller(kLift, 253 - (largest_lane(largest_by_lane(values, width)) >> 23));
      for (int64_t j = 0; j < width / kLanes; ++j) values[j] *= bits_as<float>((127 + lift) << 23);
      to.note(i).scale = bits_as<float>((127 + kLift - lift) << 23);
    }
  }

  // The decoder gives the even rows of sixteen, and then the odd ones.
  static MIXEDQ_INLINE void put_in_order(Floats& first, Floats& second) {
    const Floats low = _mm256_unpacklo_ps(first, second), high = _mm256_unpackhi_ps(first, second);
    first = _mm256_permute2f128_ps(low, high, 0x20);
    second = _mm256_permute2f128_ps(low, high, 0x31);
  }
};

// Laid into a float32's fields, a code is exact and off by a fixed power of two. A subnormal code stays subnormal.
template <int kBits_, int kExponentBits>
struct LiftedDecoder {
  using Arithmetic = LiftedArithmetic;
  static constexpr int kBits = kBits_, kZero = 0, kGap = 8 - kExponentBits;
  static constexpr float kGain = float(1 << (128 - Arithmetic::kLift)) / (1 << (1 << (kExponentBits - 1)));
  static constexpr int32_t kFields = INT32_MIN | ((1 << (kBits - 1)) - 1) << (32 - kBits - kGap);

  template <class Use>
  static MIXEDQ_INLINE void decode(const uint8_t* unit, int step, Use use) {
    MIXEDQ_EACH(part, kPanelVectors) {
      const Uints codes = Uints(Field<kBits>{step}.bytes(unit + part * kVectorBytes)) << (8 - kBits);
      // This product picks each word's low byte, extends its sign and shifts it, all at once.
      const Uints first = Uints(_mm256_maddubs_epi16(_mm256_set1_epi16(1 << (8 - kGap)), __m256i(codes)));
      const Uints second = Uints(SignedWords(codes) >> kGap);
      MIXEDQ_EACH(col, 2) {
        use(part / 2 * 2 + col, part % 2 * 2, Floats(Ints((col ? second : first) << 16) & kFields));
        use(part / 2 * 2 + col, part % 2 * 2 + 1, Floats(Ints(col ? second : first) & kFields));
      }
    }
  }
};

}  // namespace

Status multiply_avx2_zen(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  if (holds_integers(weight)) return multiply_avx2(runtime, weight, problem);
  return multiply_floats<LiftedDecoder>(runtime, weight, problem);
}

}  // namespace mixedq
