// The library's C interface. vllm_mixedq/kernels/cuda.py mirrors these types.
#pragma once

#include <cstdint>

namespace mixedq {

enum Dtype : int32_t { kBfloat16 = 1, kFloat16 = 2 };

// What one scale of an FP8 input covers.
enum Scaling : int32_t { kUnquantized = 0, kStatic = 1, kPerToken = 2, kPerGroup = 3 };

// Kernels walk along K in steps of one scale group.
constexpr int kStepCols = 128;
// K is a multiple of this, so a 16-byte load of codes is wholly inside a row or wholly past it.
constexpr int kPieceCols = 16;

// An [m, k] input. Its rows start on 16-byte boundaries.
struct Input {
  const uint8_t* values;
  const float* scales;  // [1], [m] or [m, steps]; null while a dynamic input is still 16-bit
  int64_t row_bytes;
  int32_t m, k;
  Dtype dtype;  // the 16-bit type, which the bias and the output have too
  Scaling scaling;
  int32_t is_quantized;  // `values` holds e4m3 codes
};

struct Quantization {
  Input x;
  uint8_t* codes;  // [m, k]
  float* scales;   // [m] or [m, steps]; unused for a static input
};

// out[m, n] = bias[n] + sum over k of x[m, k] * e4m3(codes[n, k]) * scales[n / block_rows, k / 128 or 0]
struct Problem {
  Input x;
  const uint8_t* codes;
  const float* scales;
  const uint16_t* bias;  // or null
  uint16_t* out;
  float* partial_sums;  // [splits, m, n rounded up to 4], if splits > 1
  int32_t n, block_rows;
  int32_t scale_cols;   // 1, or one for each step
  int32_t tile_tokens;  // 8 and 16 choose the streaming kernel; 32, 64 and 128 the tiled one
  int32_t depth;        // the streaming kernel's warps, or the tiled one's pipeline stages
  int32_t splits;       // blocks that share K
};

static_assert(sizeof(Input) == 48 && sizeof(Quantization) == 64 && sizeof(Problem) == 112, "update cuda.py too");

}  // namespace mixedq
