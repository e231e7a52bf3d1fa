// Sapphire Rapids, Zen 4 and later: BF16 and VBMI, for FP6 and FP8 weights with bf16 inputs.
#include "isa_avx512.h"

#include "gemm.h"

namespace mixedq {
namespace {

struct Bf16Arithmetic : Defaults {
  using Operand = uint16_t;
  using Vector = Floats;
  static constexpr int kTileRows = kFloatTileRows;

  static MIXEDQ_INLINE Floats dot(Floats sum, Floats weights, const uint16_t* x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)broadcast(load<int32_t>(x)));
  }

  static void pack(const InputRow& row, const Stretch<uint16_t> to) {
    for (int i = 0; i < to.count; ++i) copy(row, to.segments[i], to.operands(i));
  }

  static MIXEDQ_INLINE void copy(const InputRow& row, const Segment& segment, uint16_t* to) {
    const int64_t count = segment.end - segment.begin;
    const uint16_t* from = static_cast<const uint16_t*>(row.problem.x) + row.offset + segment.begin;
    if (count != segment.width) std::memset(to, 0, segment.width * sizeof *to);
    std::memcpy(to + segment.begin - segment.first, from, count * sizeof *to);
  }
};

// The two bytes of each code's value as a bf16; an 8-bit code's sign is left out. Shifts alone would turn subnormal
// codes into subnormal bf16 values, which the dot-product instruction reads as zero.
struct ByteTables {
  alignas(64) uint8_t low[128], high[128];
  constexpr ByteTables(int bits, int exponent_bits) : low(), high() {
    for (int code = 0; code < smaller(128, 1 << bits); ++code) {
      float value = float_value(code, bits, exponent_bits);
      if (value == 0) continue;
      int sign_and_exponent = 127;
      if (value < 0) value = -value, sign_and_exponent += 256;
      for (; value >= 2; value /= 2) ++sign_and_exponent;
      for (; value < 1; value *= 2) --sign_and_exponent;
      const int word = sign_and_exponent << 7 | int((value - 1) * 128);
      low[code] = word & 0xFF;
      high[code] = word >> 8;
    }
  }
};

template <int kBits_, int kExponentBits>
struct Bf16Decoder {
  using Arithmetic = Bf16Arithmetic;
  static constexpr int kBits = kBits_, kZero = 0;
  static constexpr float kGain = 1;
  static constexpr ByteTables kTables{kBits, kExponentBits};

  static MIXEDQ_INLINE __m512i bytes_from(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
  }

  template <class Use>
  static MIXEDQ_INLINE void decode(const uint8_t* unit, int step, Use use) {
    MIXEDQ_EACH(pair, 2) {
      // Bytes interleave within 128-bit lanes, so each lane is given four rows from each half of the panel.
      const __m512i order = {0, 4, 1, 5, 2, 6, 3, 7};
      const __m512i codes =
          _mm512_permutexvar_epi64(order, __m512i(Field<kBits>{step}.bytes(unit + pair * kVectorBytes)));
      const __m512i low = bytes_from(kTables.low, codes);
      const __m512i high = bytes_from(kTables.high, codes) | __m512i(Words(codes) & 0x8080);
      use(2 * pair, 0, Floats(_mm512_unpacklo_epi8(low, high)));
      use(2 * pair, 1, Floats(_mm512_unpackhi_epi8(low, high)));
    }
  }
};

}  // namespace

Status multiply_avx512_bf16(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  if (holds_integers(weight) || problem.x_dtype != kBfloat16) return multiply_avx512_vnni(runtime, weight, problem);
  return multiply_floats<Bf16Decoder>(runtime, weight, problem);
}

}  // namespace mixedq
