// The library's C interface. vllm_mixedq/kernels/cuda/library.py mirrors these types.
#pragma once

#include <cstdint>

namespace mixedq {

enum Dtype : int32_t { kBfloat16 = 1, kFloat16 = 2, kFloat32 = 3 };

// What one scale of an FP8 input covers.
enum Scaling : int32_t { kUnquantized = 0, kStatic = 1, kPerToken = 2, kPerGroup = 3 };

// The type of a weight's codes. The numbers 2 to 8 stand for integers of that many bits.
enum Element : int32_t { kMxfp4 = 9, kNvfp4 = 10, kE4m3 = 11 };

// Kernels walk along K in steps of this many columns.
constexpr int kStepCols = 128;
// An input's rows are a multiple of this long, so a piece of them is wholly inside a row or wholly past it.
constexpr int kPieceCols = 16;
constexpr int kMaxParts = 16;
// As a `group_shift`: one scale covers all of K.
constexpr int kWholeRow = 31;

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

// An [n, k] weight, or a stack of them for experts. FP8 codes are row after row, with fp32 scales. The rest are in
// lane order, which codes.cuh describes. Scales for whole rows are always [n / block_rows].
struct Part {
  const uint8_t* codes;
  const uint8_t* scales;
  const uint32_t* zeros;          // or null
  const float* global_scales;     // [n / global_rows], or null
  const int32_t* expert_indices;  // each expert's place in the stack or -1; null if it has them all
  int32_t first_row, n;           // which of the outputs it gives
  int32_t first_block;            // of the grid's blocks along N. Stacks that give the same outputs share blocks.
  Element element;
  Dtype scale_dtype;  // for integers
  int32_t block_rows, scale_cols, global_rows;
  int32_t group_shift;  // a scale covers 2^group_shift columns
};

// A grouped GEMM's (token, choice) pairs, in tiles that each have one expert.
struct Routing {
  const int32_t* tile_experts;  // -1 for a spare tile; null in a dense GEMM
  const int32_t* tile_pairs;    // [tiles, tile_tokens] with -1 in spare slots; null if tile i holds pair i alone
  const float* pair_scales;     // or null
  int32_t experts;
  int32_t pairs_a_row;  // how many neighbouring pairs read the same row of the input
};

struct Sorting {
  const int32_t* expert_ids;  // [pairs]
  int32_t* tile_experts;
  int32_t* tile_pairs;
  int32_t pairs, experts, tiles, tile_tokens;
};

// out[m, part.first_row + i] = bias[part.first_row + i] + sum over k of x[m, k] * part[i, k], for every part.
// The parts are all FP8, or all in lane order.
struct Problem {
  Input x;
  Routing routing;
  const uint16_t* bias;  // or null
  uint16_t* out;
  float* partial_sums;  // [splits, m, n rounded up to 4], if splits > 1. The parts then start at multiples of 4.
  int64_t out_stride, bias_stride;
  int32_t n;
  int32_t tiles, row_blocks;  // the grid, along M and along N
  int32_t tile_tokens;        // 8 and 16 choose the streaming kernel; 32, 64 and 128 the tiled one
  int32_t depth;              // the streaming kernel's warps, or the tiled one's pipeline stages
  int32_t row_warps;          // of the streaming kernel's warps, how many lie side by side along N
  int32_t splits;             // blocks that share K
  int32_t is_early;           // a programmatic dependent launch
  int32_t warp_bytes;         // the shared memory of each streaming warp, which the library works out
  int32_t part_count;
  Part parts[kMaxParts];
};

// Rows of a weight as numbers, in an output that is [rows, k rounded up to a step].
struct Decoding {
  Part part;
  const int64_t* row_numbers;  // or null, for the rows from `first_row` on
  uint8_t* out;
  int32_t first_row, rows, k;
  Dtype dtype;
};

static_assert(sizeof(Input) == 48 && sizeof(Quantization) == 64 && sizeof(Part) == 80 && sizeof(Sorting) == 40 &&
                  sizeof(Problem) == 160 + kMaxParts * sizeof(Part) && sizeof(Decoding) == 112,
              "update library.py too");

}  // namespace mixedq
