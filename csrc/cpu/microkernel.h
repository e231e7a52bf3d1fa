// One panel of a weight times one batch of x.
//
// Each output is summed in the same order whichever path runs, so neither the batch nor the threads change it.
#pragma once

#include <type_traits>

#include "decoders.h"
#include "prefetch.h"
#include "scales.h"

namespace mixedq {
namespace {

using PanelSums = Floats[kPanelVectors];

struct PanelJob {
  const Plan& plan;
  PanelUnits units;
  PanelScales scales;
  bool has_zeros;
  const void* x;      // [segment][row][the segment's width]
  const Note* notes;  // [segment][row]
  int64_t num_rows;
  PanelSums* sums;  // [row], which start as zeros
};

// The sums of `kRows` rows of x by `kVectors` vectors of a panel's rows, over one segment.
template <class Arithmetic, int kRows, int kVectors>
struct Tile {
  using Vector = typename Arithmetic::Vector;
  Vector sums[kRows][kVectors];

  MIXEDQ_INLINE void clear() {
    MIXEDQ_EACH(row, kRows)
      MIXEDQ_EACH(vector, kVectors) {
        sums[row][vector] = Vector{};
      }
  }

  // `add(col, sums)` adds the products of the `kCols` columns from `col`.
  template <int kCols, class Add>
  MIXEDQ_INLINE void accumulate(int64_t width, Add add) {
    clear();
    int64_t col = 0;
    if constexpr (Arithmetic::kRunCols == kSegmentCols) {
      do add(col, sums);
      while ((col += kCols) < width);
    } else {
      do {
        Vector run[kRows][kVectors];
        MIXEDQ_EACH(row, kRows)
          MIXEDQ_EACH(vector, kVectors) {
            run[row][vector] = Vector{};
          }
        const int64_t end = smaller(width, col + Arithmetic::kRunCols);
        do add(col, run);
        while ((col += kCols) < end);
        MIXEDQ_EACH(row, kRows)
          MIXEDQ_EACH(vector, kVectors) {
            sums[row][vector] = Arithmetic::widened(sums[row][vector], run[row][vector]);
          }
      } while (col < width);
    }
  }

  MIXEDQ_INLINE void take_out_zeros(int first_vector, const GroupScales& group, const Note* notes, bool has_zeros,
                                    int32_t zero) {
    if (has_zeros) {
      MIXEDQ_EACH(row, kRows)
        MIXEDQ_EACH(vector, kVectors) {
          sums[row][vector] -= group.zeros[first_vector + vector] * notes[row].sum;
        }
    } else {
      MIXEDQ_EACH(row, kRows)
        MIXEDQ_EACH(vector, kVectors) {
          sums[row][vector] -= zero * broadcast(notes[row].sum);
        }
    }
  }

  MIXEDQ_INLINE void scale_into(PanelSums* totals, int first_vector, const GroupScales& group, const Note* notes) {
    MIXEDQ_EACH(row, kRows) {
      const Floats x_scale = Arithmetic::kScalesInput ? broadcast(notes[row].scale) : Floats{};
      MIXEDQ_EACH(vector, kVectors) {
        const Floats scales = group.scales[first_vector + vector];
        Floats& total = totals[row][first_vector + vector];
        if (vector % 2 == 0) Arithmetic::put_in_order(sums[row][vector], sums[row][vector + 1]);
        if constexpr (Arithmetic::kIsInteger) {
          // The product of the scales need not wait for the sums.
          total = fma(to_floats(sums[row][vector]), scales * x_scale, total);
        } else if constexpr (Arithmetic::kScalesInput) {
          total = fma(sums[row][vector] * scales, x_scale, total);
        } else {
          total = fma(sums[row][vector], scales, total);
        }
      }
    }
  }
};

// Many rows of x by a segment that is already decoded. It does not depend on the decoder.
template <class Arithmetic>
struct DecodedSegment {
  using Operand = typename Arithmetic::Operand;
  using Vector = typename Arithmetic::Vector;
  static constexpr int kDepth = 4 / sizeof(Operand);
  // Words are multiplied with their signs, so their zero points come out once, and not for each row of x.
  static constexpr bool kIsCentered = Arithmetic::kIsInteger && sizeof(Operand) == 2;
  // With AVX2's few registers, words go fastest in tiles that are as wide as the panel.
  static constexpr bool kIsWide = kIsCentered && kVectorBytes == 32;
  static constexpr int kTileRows = kIsWide ? 2 : Arithmetic::kTileRows, kStripVectors = kIsWide ? kPanelVectors : 2;
  static_assert(kBatchRows % kTileRows == 0);

  Vector weights[kPanelVectors / kStripVectors][kSegmentCols / kDepth][kStripVectors];
  GroupScales group;
  int64_t width;
  bool has_zeros;
  int32_t zero;
  mutable Backlog backlog;

  static MIXEDQ_INLINE Ints centered(Ints codes, Ints zeros) { return Ints(Words(codes) - Words(zeros)); }

  MIXEDQ_INLINE void put(int64_t slice, int vector, Vector decoded, Ints zeros) {
    if constexpr (kIsCentered) decoded = centered(decoded, zeros);
    weights[vector / kStripVectors][slice][vector % kStripVectors] = decoded;
  }

  MIXEDQ_INLINE void multiply(const Operand* x, const Note* notes, int64_t num_rows, PanelSums* totals) const {
    if constexpr (kIsWide) {
      if (width == 16) return multiply_rows<16>(x, notes, num_rows, totals);
      if (width == 32) return multiply_rows<32>(x, notes, num_rows, totals);
      if (width == 64) return multiply_rows<64>(x, notes, num_rows, totals);
      if (width == 128) return multiply_rows<128>(x, notes, num_rows, totals);
    }
    multiply_rows<0>(x, notes, num_rows, totals);
  }

  // `kWidth` is the width, or 0 for any. A segment that is unrolled whole saves each sum's first addition.
  template <int kWidth, int kRows = kTileRows>
  __attribute__((noinline)) void multiply_rows(const Operand* x, const Note* notes, int64_t num_rows,
                                               PanelSums* totals) const {
    const int64_t stride = kWidth ? kWidth : width;
    for (; num_rows >= kRows; num_rows -= kRows, x += kRows * stride, notes += kRows, totals += kRows) {
      if constexpr (kVectorBytes == 32 && (kWidth == 0 || kWidth > 32)) backlog.fetch_some();
      for (int strip = 0; strip < kPanelVectors / kStripVectors; ++strip) {
        multiply_tile<kWidth, kRows>(strip, x, notes, totals);
      }
    }
    if constexpr (kRows > 1) {
      if (num_rows) multiply_rows<kWidth, kRows - 1>(x, notes, num_rows, totals);
    }
  }

  template <int kWidth, int kRows>
  MIXEDQ_INLINE void multiply_tile(int strip, const Operand* x, const Note* notes, PanelSums* totals) const {
    constexpr int kSlices = kWidth ? smaller(kWidth, 32) / kDepth : kIsWide ? 8 : 4;
    const int64_t stride = kWidth ? kWidth : width;
    Tile<Arithmetic, kRows, kStripVectors> tile;
    tile.template accumulate<kSlices * kDepth>(stride, [&](uint64_t col, auto& sums) MIXEDQ_LAMBDA {
      const auto* slices = weights[strip] + col / kDepth;
      if constexpr (kIsWide) slices = opaque(slices);
      MIXEDQ_EACH(slice, kSlices) {
        Vector decoded[kStripVectors];
        MIXEDQ_EACH(vector, kStripVectors) {
          decoded[vector] = slices[slice][vector];
          if constexpr (kIsWide) decoded[vector] = in_register(decoded[vector]);
        }
        MIXEDQ_EACH(row, kRows) {
          MIXEDQ_EACH(vector, kStripVectors) {
            sums[row][vector] =
                Arithmetic::dot(sums[row][vector], decoded[vector], x + row * stride + col + slice * kDepth);
          }
        }
      }
    });
    if constexpr (Arithmetic::kIsInteger && !kIsCentered) {
      tile.take_out_zeros(strip * kStripVectors, group, notes, has_zeros, zero);
    }
    tile.scale_into(totals, strip * kStripVectors, group, notes);
  }
};

template <class Decoder>
struct Microkernel {
  using Arithmetic = typename Decoder::Arithmetic;
  using Operand = typename Arithmetic::Operand;
  using Vector = typename Arithmetic::Vector;
  static constexpr int kUnitCols = unit_cols(Decoder::kBits), kUnitBytes = unit_bytes(Decoder::kBits);
  using Decoded = DecodedSegment<Arithmetic>;
  // Other codes need more registers for masks and tables than a tile leaves.
  static constexpr bool kDecodesIntoTile = Decoded::kIsWide && 8 % Decoder::kBits == 0 &&
                                           std::is_same_v<Decoder, IntegerDecoder<Arithmetic, Decoder::kBits>>;

  // Where there is a gemv.h, one row never comes here.
  template <int kRows = kHasGemv ? 2 : 1>
  static void multiply(const PanelJob& job) {
    if constexpr (kRows > kFusedRows) {
      decode_then_multiply(job);
    } else {
      job.num_rows == kRows ? multiply_while_decoding<kRows>(job) : multiply<kRows + 1>(job);
    }
  }

  // `use(col, vector, weights)`, with `col` counted from the unit's start.
  template <class Use>
  static MIXEDQ_INLINE void decode_unit(const uint8_t* unit, Use use) {
    if constexpr (kVectorBytes != 32) prefetch_for_unit<kUnitBytes>(unit);
    MIXEDQ_EACH(step, kUnitCols / kStepCols) {
      if constexpr (kVectorBytes == 32) prefetch_for_step<Decoder::kBits>(unit, step);
      Decoder::decode(unit, step, [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
        use(step * kStepCols + col, vector, weights);
      });
    }
  }

  template <class Body>
  static MIXEDQ_INLINE void for_each_segment(const PanelJob& job, int64_t num_rows, GroupScales& group, Body body) {
    const Operand* x = static_cast<const Operand*>(job.x);
    const Note* notes = job.notes;
    int64_t group_read = -1;
    for (const Segment *segment = job.plan.segments.items, *end = segment + job.plan.num_segments; segment < end;
         ++segment) {
      if (segment->group != group_read) job.scales.read<Decoder::kBits>(group_read = segment->group, group);
      const int64_t width = segment->width;
      body(segment->first, width, x, notes);
      x += num_rows * width, notes += num_rows;
    }
  }

  template <int kRows>
  static __attribute__((noinline)) void multiply_while_decoding(const PanelJob& job) {
    // One row has too few sums to hide a dot product's latency. Integers add exactly, so there each sum is split.
    constexpr int kChains = kRows == 1 && Arithmetic::kIsInteger && kPanelVectors <= 2 ? 2 : 1;
    const PanelUnits units = job.units;
    GroupScales group;
    for_each_segment(
        job, kRows, group, [&](int64_t start, int64_t width, const Operand* x, const Note* notes) MIXEDQ_LAMBDA {
          Tile<Arithmetic, kRows * kChains, kPanelVectors> chains;
          chains.template accumulate<kUnitCols>(width, [&](int64_t first, auto& sums) MIXEDQ_LAMBDA {
            decode_unit(
                units.at<Decoder::kBits>(start + first), [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
                  MIXEDQ_EACH(row, kRows) {
                    Vector& sum = sums[row + col * sizeof(Operand) / 4 % kChains][vector];
                    sum = Arithmetic::dot(sum, weights, x + row * width + first + col);
                  }
                });
          });
          Tile<Arithmetic, kRows, kPanelVectors> tile;
          MIXEDQ_EACH(row, kRows)
            MIXEDQ_EACH(vector, kPanelVectors) {
              tile.sums[row][vector] = chains.sums[row][vector];
              if constexpr (kChains == 2) tile.sums[row][vector] += chains.sums[1][vector];
            }
          if constexpr (Arithmetic::kIsInteger) tile.take_out_zeros(0, group, notes, job.has_zeros, Decoder::kZero);
          tile.scale_into(job.sums, 0, group, notes);
        });
  }

  static __attribute__((noinline)) void decode_then_multiply(const PanelJob& job) {
    const PanelUnits units = job.units;
    Decoded decoded;
    decoded.has_zeros = job.has_zeros, decoded.zero = Decoder::kZero;
    const auto run = [&](int64_t start, int64_t width, const Operand* x, const Note* notes) MIXEDQ_LAMBDA {
      Ints zeros[kPanelVectors];  // in both words of a lane
      MIXEDQ_EACH(vector, kPanelVectors) {
        const Ints zero = job.has_zeros ? decoded.group.zeros[vector] : broadcast(Decoder::kZero);
        zeros[vector] = zero | zero << 16;
      }
      constexpr int kRowsDone = kDecodesIntoTile ? Decoded::kTileRows : 0;
      if constexpr (kRowsDone > 0) {
        decode_into_first_tile(units.at<Decoder::kBits>(start), width, zeros, x, decoded)
            .scale_into(job.sums, 0, decoded.group, notes);
      } else {
        for (int64_t first = 0, slice = 0; first < width; first += kUnitCols, slice += kUnitCols / Decoded::kDepth) {
          decode_unit(units.at<Decoder::kBits>(start + first), [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
            decoded.put(slice + col / Decoded::kDepth, vector, weights, zeros[vector]);
          });
        }
      }
      decoded.width = width;
      decoded.backlog = {units.at<Decoder::kBits>(start + width), width / kUnitCols * kUnitBytes};
      decoded.multiply(x + kRowsDone * width, notes + kRowsDone, job.num_rows - kRowsDone, job.sums + kRowsDone);
    };
    for_each_segment(job, job.num_rows, decoded.group, run);
  }

  // Decoding alone waits for its stores and leaves the multipliers idle. So this also returns the first rows' sums.
  // It decodes one slice at a time, which is all that fits in the registers beside them.
  static MIXEDQ_INLINE auto decode_into_first_tile(const uint8_t* unit, int64_t width, const Ints* zeros,
                                                   const Operand* x, Decoded& decoded) {
    constexpr int kRows = Decoded::kTileRows, kDepth = Decoded::kDepth;
    Tile<Arithmetic, kRows, kPanelVectors> tile;
    tile.clear();
    auto* slices = decoded.weights[0];
    const Operand* const end = x + width;
    do {
      MIXEDQ_EACH(slice, kUnitCols / kDepth) {
        const int step = slice * kDepth / kStepCols, step_col = slice * kDepth % kStepCols;
        if (step_col == 0) prefetch_for_step<Decoder::kBits>(unit, step);
        unit = opaque(unit), zeros = opaque(zeros);
        Vector centered[kPanelVectors];
        Decoder::decode(unit, step, [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
          if (col != step_col) return;
          slices[slice][vector] = centered[vector] = in_register(Decoded::centered(weights, zeros[vector]));
        });
        MIXEDQ_EACH(row, kRows)
          MIXEDQ_EACH(vector, kPanelVectors) {
            Vector& sum = tile.sums[row][vector];
            sum = Arithmetic::dot(sum, centered[vector], x + row * width + slice * kDepth);
          }
      }
      unit += kUnitBytes, slices += kUnitCols / kDepth;
    } while ((x += kUnitCols) < end);
    return tile;
  }
};

}  // namespace
}  // namespace mixedq
