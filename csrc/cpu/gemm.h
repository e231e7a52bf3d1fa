// The GEMM that every form shares. A form supplies a `Simd` type with:
//
//   Vector, kLanes   a vector of floats; two of them make a strip of output features
//   kTileRows        how many tokens' accumulators fit in registers
//   Operand          the type that x is multiplied in
//   Weights          two columns of a strip, decoded
//   kDecodeGain      what makes up for a decoder that leaves its values scaled down
//   decode, accumulate, put_in_order, fma
//
// Each output is summed in the same order whatever the batch and the thread count, so neither changes it.
#pragma once

#include <cstdlib>

#include "convert.h"

namespace mixedq {
namespace {

// Columns between two scalings. Their decoded weights (8 or 16 KiB) stay in L1 while all tokens use them.
constexpr int64_t kChunkCols = 128;
// Tokens that share one decoding. Their sums take 16 KiB of L1.
constexpr int64_t kBatchRows = 128;
// The hardware prefetcher stops at each 4 KiB page, which a single sequential stream crosses all the time.
constexpr int64_t kPrefetchBytes = 4096;
// Below this many multiply-adds or copied values, waking another thread costs more than it saves.
constexpr int64_t kTaskProducts = 1 << 16;
constexpr int64_t kTaskCopies = 1 << 15;

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
constexpr int64_t smaller(int64_t first, int64_t second) { return first < second ? first : second; }

enum Source { kDecode, kDecodeAndKeep, kKept };

template <class Simd>
struct Gemm {
  using Operand = typename Simd::Operand;
  using Vector = typename Simd::Vector;
  using Weights = typename Simd::Weights;
  static constexpr int kStripRows = 2 * Simd::kLanes;
  static_assert(kPanelRows % kStripRows == 0 && kBatchRows % Simd::kTileRows == 0 && kChunkCols % 2 == 0);

  const Problem& problem;
  // x as [chunk][token][kChunkCols]. Its own rows are often 8 KiB apart, and would share one L1 set.
  Operand* packed_x;

  // One strip's columns between two scalings.
  struct Segment {
    const uint8_t* codes;
    int64_t num_pairs;
    const float* scales;
    Weights* kept;
  };

  static Status run(const Problem& problem, ParallelFor parallel_for) {
    const int64_t num_packed = ceil_div(problem.k, kChunkCols) * problem.m * kChunkCols;
    Gemm gemm{problem, static_cast<Operand*>(std::aligned_alloc(64, num_packed * sizeof(Operand)))};
    if (!gemm.packed_x) return kOutOfMemory;
    const int64_t num_panels = ceil_div(problem.n, kPanelRows);
    const int64_t panel_grain = ceil_div(kTaskProducts, problem.m * kPanelRows * problem.k);
    const bool failed = parallel_for(0, problem.m, ceil_div(kTaskCopies, problem.k), pack_tokens, &gemm) ||
                        parallel_for(0, num_panels, panel_grain, multiply_panels, &gemm);
    std::free(gemm.packed_x);
    return failed ? kPoolFailed : kOk;
  }

  static void pack_tokens(int64_t begin, int64_t end, void* context) {
    const Gemm& gemm = *static_cast<Gemm*>(context);
    const Problem& p = gemm.problem;
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t col = 0; col < p.k; col += kChunkCols) {
        Operand* to = gemm.packed_at(token, col);
        const int64_t count = smaller(kChunkCols, p.k - col), offset = token * p.x_stride + col;
        if constexpr (sizeof(Operand) == sizeof(float)) {
          widen(p.x, offset, p.x_dtype, count, to);
        } else {
          std::memcpy(to, static_cast<const Operand*>(p.x) + offset, count * sizeof(Operand));
        }
        if (count % 2) to[count] = 0;
      }
    }
  }

  static void multiply_panels(int64_t begin, int64_t end, void* context) {
    const Gemm& gemm = *static_cast<Gemm*>(context);
    for (int64_t token = 0; token < gemm.problem.m; token += kBatchRows) {
      for (int64_t panel = begin; panel < end; ++panel) {
        gemm.multiply_panel(panel, token, smaller(kBatchRows, gemm.problem.m - token));
      }
    }
  }

  Operand* packed_at(int64_t token, int64_t col) const {
    return packed_x + (col / kChunkCols * problem.m + token) * kChunkCols + col % kChunkCols;
  }

  void multiply_panel(int64_t panel, int64_t first_token, int64_t num_tokens) const {
    const Problem& p = problem;
    const int64_t first_row = panel * kPanelRows, num_rows = smaller(kPanelRows, p.n - first_row);
    alignas(64) float sums[kBatchRows][kPanelRows];
    alignas(64) float scales[kPanelRows] = {};
    Weights kept[kChunkCols / 2];

    if (p.bias) widen(p.bias, first_row, p.out_dtype, num_rows, scales);
    for (int64_t token = 0; token < num_tokens; ++token) std::memcpy(sums[token], scales, sizeof scales);

    const int64_t num_groups = ceil_div(p.k, p.block_cols);
    const uint8_t* codes = p.codes + panel * ceil_div(p.k, 2) * kPairBytes;
    const int64_t block_row = first_row / p.block_rows, rows_left = p.block_rows - first_row % p.block_rows;
    for (int64_t group = 0; group < num_groups; ++group) {
      gather_scales(block_row * num_groups + group, num_groups, rows_left, num_rows, scales);
      const int64_t group_end = smaller(p.k, (group + 1) * p.block_cols);
      for (int64_t col = group * p.block_cols, end; col < group_end; col = end) {
        end = smaller(group_end, (col / kChunkCols + 1) * kChunkCols);
        for (int row = 0; row < num_rows; row += kStripRows) {
          const Segment segment{codes + col / 2 * kPairBytes + 2 * row, ceil_div(end - col, 2), scales + row, kept};
          multiply_segment(segment, packed_at(first_token, col), num_tokens, &sums[0][row]);
        }
      }
    }
    for (int64_t token = 0; token < num_tokens; ++token) {
      narrow(sums[token], num_rows, p.out, (first_token + token) * p.n + first_row, p.out_dtype);
    }
  }

  // `index` is the first row's scale, and `rows_left` how many rows share it.
  void gather_scales(int64_t index, int64_t stride, int64_t rows_left, int64_t num_rows, float* scales) const {
    if (rows_left >= num_rows) {
      const float shared = scale_at(index);
      for (int row = 0; row < kPanelRows; ++row) scales[row] = shared;
      return;
    }
    for (int64_t row = 0; row < num_rows; ++row, --rows_left) {
      if (rows_left == 0) index += stride, rows_left = problem.block_rows;
      scales[row] = scale_at(index);
    }
  }

  float scale_at(int64_t index) const {
    if (!problem.scales_are_ue8m0) return static_cast<const float*>(problem.scales)[index] * Simd::kDecodeGain;
    return bits_as<float>(uint32_t{static_cast<const uint8_t*>(problem.scales)[index]} << 23) * Simd::kDecodeGain;
  }

  static void multiply_segment(const Segment& segment, const Operand* x, int64_t num_tokens, float* sums) {
    constexpr int kFull = Simd::kTileRows;
    if (num_tokens <= kFull) return multiply_short_tile<kFull, kDecode>(num_tokens, segment, x, sums);
    multiply_tile<kFull, kDecodeAndKeep>(segment, x, sums);
    for (int64_t token = kFull; token < num_tokens; token += kFull) {
      multiply_short_tile<kFull, kKept>(num_tokens - token, segment, x + token * kChunkCols, sums + token * kPanelRows);
    }
  }

  template <int kTokens, Source kSource>
  static void multiply_short_tile(int64_t num_tokens, const Segment& segment, const Operand* x, float* sums) {
    if constexpr (kTokens > 1) {
      if (num_tokens < kTokens) return multiply_short_tile<kTokens - 1, kSource>(num_tokens, segment, x, sums);
    }
    multiply_tile<kTokens, kSource>(segment, x, sums);
  }

  template <int kTokens, Source kSource>
  static void multiply_tile(const Segment& segment, const Operand* x, float* sums) {
    const uint8_t* codes = segment.codes;
    Weights* kept = segment.kept;
    Vector products[kTokens][2];
#pragma GCC unroll 16
    for (int token = 0; token < kTokens; ++token) products[token][0] = products[token][1] = Vector{};
    for (int64_t left = segment.num_pairs; left > 0; --left, codes += kPairBytes, ++kept, x += 2) {
      Weights weights;
      if constexpr (kSource == kKept) {
        weights = *kept;
      } else {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(codes) + kPrefetchBytes));
        weights = Simd::decode(codes);
        if constexpr (kSource == kDecodeAndKeep) *kept = weights;
      }
#pragma GCC unroll 16
      for (int token = 0; token < kTokens; ++token) {
        Simd::accumulate(products[token][0], products[token][1], weights, x + token * kChunkCols);
      }
    }
    const Vector* scales = reinterpret_cast<const Vector*>(segment.scales);
#pragma GCC unroll 16
    for (int token = 0; token < kTokens; ++token) {
      Vector* sum = reinterpret_cast<Vector*>(sums + token * kPanelRows);
      Simd::put_in_order(products[token][0], products[token][1]);
      sum[0] = Simd::fma(products[token][0], scales[0], sum[0]);
      sum[1] = Simd::fma(products[token][1], scales[1], sum[1]);
    }
  }
};

// What the forms that multiply in float32 have in common. `Base` supplies the vector type and the decoder.
template <class Base>
struct Float32Simd : Base {
  using Operand = float;
  using Vector = typename Base::Vector;

  struct Weights {
    Vector first_col[2], second_col[2];
  };

  static Weights decode(const uint8_t* codes) {
    Weights weights;
    Base::decode_pairs(codes, weights.first_col[0], weights.second_col[0]);
    Base::decode_pairs(codes + 2 * Base::kLanes, weights.first_col[1], weights.second_col[1]);
    return weights;
  }

  static void accumulate(Vector& low, Vector& high, const Weights& weights, const float* x) {
    const Vector first = Base::broadcast(x[0]), second = Base::broadcast(x[1]);
    low = Base::fma(weights.second_col[0], second, Base::fma(weights.first_col[0], first, low));
    high = Base::fma(weights.second_col[1], second, Base::fma(weights.first_col[1], first, high));
  }

  static void put_in_order(Vector&, Vector&) {}
};

}  // namespace
}  // namespace mixedq
