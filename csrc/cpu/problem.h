// The library's C interface. vllm_mixedq/kernels/cpu/library.py mirrors these types.
//
// A weight is stored as panels of 32 rows, so that a kernel's vector lanes are output features.
// A panel is a run of steps. A step is four columns, or 128 codes, in this order:
//
//   integers and FP4   [32 rows][4 columns]           as integer dot products take them
//   FP6 and FP8        [2 pairs][32 rows][2 columns]  as conversions from 16 bits give them
//
// A unit is the fewest steps, four or eight, whose codes fill whole lines of 128 bytes. Byte `i` of its lines holds
// code `i` of each step. Each line in turn takes as many whole codes as fit, from its low bits up. The bits left at the
// top of the lines make a little-endian stream of the other steps' codes. So most codes take one mask to extract.
//
// Where each row has its own scales, they are stored [panel][group][32 rows], and so are the packed zero points.
// Those of taller blocks stay as numerics has them.
#pragma once

#include <cstdint>

#define MIXEDQ_EXPORT extern "C" __attribute__((visibility("default")))
#define MIXEDQ_INLINE inline __attribute__((always_inline))

namespace mixedq {

enum Dtype : int64_t { kFloat32, kBfloat16, kFloat16, kUe8m0, kE4m3 };
enum Status : int32_t { kOk, kOutOfMemory, kPoolFailed, kFormUnavailable, kOutOfRange, kNotFinite };
// Each form needs all that the one before it does.
enum Form : int64_t { kPortable, kAvx2, kAvx2Zen, kAvx512, kAvx512Vnni, kAvx512Bf16 };

// torch_parallel_for, from torch's stable C ABI. The caller passes its address, so that this
// library builds with no torch installed and loads under any release.
using Task = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task task, void* context);

struct Runtime {
  ParallelFor parallel_for;
  int64_t num_threads;
  Form form;
};

// weight[n, k] = (value(code) - zero) * scale * global scale. Each expert has its own of all four.
struct Weight {
  uint8_t* codes;
  uint8_t* scales;
  uint8_t* zeros;        // or null
  float* global_scales;  // each for an equal run of rows, or null
  int64_t num_global_scales;
  int64_t rows, cols, block_rows, block_cols;
  int64_t bits, exponent_bits;
  Dtype scale_dtype;
};

// out[p] = (x[p / pairs_per_token] @ weight[e].T + bias[e]) * pair_scales[p], for e = expert_ids[p] >= 0.
struct Problem {
  const void* x;
  const void* bias;  // in out_dtype, or null
  void* out;
  const int32_t* expert_ids;  // null for a dense layer
  const float* pair_scales;   // or null
  int64_t num_pairs, pairs_per_token, num_experts;
  int64_t x_stride, out_stride;
  Dtype x_dtype, out_dtype;
  int64_t rounds_to_int8;  // the input scheme is int8_token
};

// A weight before it is quantized.
struct Source {
  const void* values;
  int64_t stride;
  Dtype dtype;
  double top;  // what a block's largest magnitude is scaled to
};

// One for each instruction set, each in a file compiled with that set's flags.
using Multiply = Status(const Runtime& runtime, const Weight& weight, const Problem& problem);
Multiply multiply_portable, multiply_avx2, multiply_avx2_zen, multiply_avx512, multiply_avx512_vnni,
    multiply_avx512_bf16;
using Quantize = Status(const Runtime& runtime, const Weight& weight, const Source& source);
Quantize quantize_portable, quantize_avx2, quantize_avx512;

extern const bool kIsIntel __attribute__((visibility("hidden")));

// Whatever has code in a header has internal linkage: each form compiles its own copy, and the linker must never
// hand one form another's instructions. For the same reason no form uses the standard library's containers.
namespace {

constexpr int64_t kPanelRows = 32;
constexpr int64_t kStepCols = 4;
constexpr int64_t kLineBytes = kPanelRows * kStepCols;

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int64_t smaller(int64_t first, int64_t second) { return first < second ? first : second; }
constexpr int64_t larger(int64_t first, int64_t second) { return first < second ? second : first; }

constexpr int64_t size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : dtype <= kFloat16 ? 2 : 1; }
constexpr int64_t unit_cols(int64_t bits) { return bits % 2 ? 32 : 16; }
// The length of a row as numerics packs it.
constexpr int64_t packed_bytes(int64_t count, int64_t bits) { return bits == 8 ? count : ceil_div(count, 8) * bits; }
constexpr int64_t unit_bytes(int64_t bits) { return unit_cols(bits) * bits * kPanelRows / 8; }
// Twice an FP4 value is a whole number.
constexpr bool holds_integers(const Weight& w) { return w.exponent_bits == 0 || w.bits == 4; }

// `width` bits of a code, from bit `shift` of a line's byte.
struct Piece {
  int line, shift, width;
};

// The piece of a step's code that starts at its bit `bit`. Its width is 0 if none does.
MIXEDQ_INLINE constexpr Piece piece_at(int bits, int step, int bit) {
  const int per_line = 8 / bits, spare = 8 % bits, whole_steps = unit_bytes(bits) / kLineBytes * per_line;
  if (!spare || step < whole_steps) return {step / per_line, step % per_line * bits, bit ? 0 : bits};
  const int position = (step - whole_steps) * bits + bit, used = position % spare;
  return {position / spare, 8 - spare + used, bit && used ? 0 : int(smaller(spare - used, bits - bit))};
}

// Where the units of one panel are.
struct PanelUnits {
  uint8_t* codes;

  PanelUnits(const Weight& w, int64_t expert, int64_t panel) {
    const int64_t panel_bytes = ceil_div(w.cols, unit_cols(w.bits)) * unit_bytes(w.bits);
    codes = w.codes + (expert * ceil_div(w.rows, kPanelRows) + panel) * panel_bytes;
  }

  template <int kBits>
  MIXEDQ_INLINE uint8_t* at(uint64_t col) const {
    return codes + col / unit_cols(kBits) * unit_bytes(kBits);
  }
};

}  // namespace
}  // namespace mixedq
