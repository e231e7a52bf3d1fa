// One panel of a weight times one batch of x.
//
// Each output is summed in the same order whichever path runs, so neither the batch nor the threads change it.
#pragma once

#include "decoders.h"
#include "prefetch.h"
#include "scales.h"

namespace mixedq {
namespace {

using PanelSums = Floats[kPanelVectors];

struct PanelJob {
  const Plan& plan;
  PanelUnits units;
  const PanelScales& scales;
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

  // `add(col, sums)` adds the products of the `kCols` columns from `col`.
  template <int kCols, class Add>
  MIXEDQ_INLINE void accumulate(int64_t width, Add add) {
    MIXEDQ_EACH(row, kRows)
      MIXEDQ_EACH(vector, kVectors) {
        sums[row][vector] = Vector{};
      }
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
    MIXEDQ_EACH(row, kRows)
      MIXEDQ_EACH(vector, kVectors) {
        const Floats scales = group.scales[first_vector + vector];
        Floats& total = totals[row][first_vector + vector];
        if (vector % 2 == 0) Arithmetic::put_in_order(sums[row][vector], sums[row][vector + 1]);
        if constexpr (Arithmetic::kScalesInput) {
          total = fma(__builtin_convertvector(sums[row][vector], Floats) * scales, broadcast(notes[row].scale), total);
        } else {
          total = fma(sums[row][vector], scales, total);
        }
      }
  }
};

// Many rows of x by a segment that is already decoded. It does not depend on the decoder.
template <class Arithmetic>
struct DecodedSegment {
  using Operand = typename Arithmetic::Operand;
  using Vector = typename Arithmetic::Vector;
  static constexpr int kDepth = 4 / sizeof(Operand), kStripVectors = 2;
  static_assert(kBatchRows % Arithmetic::kTileRows == 0);
  // Words are multiplied with their signs, so their zero points come out once, and not for each row of x.
  static constexpr bool kIsCentered = Arithmetic::kIsInteger && sizeof(Operand) == 2;

  Vector weights[kPanelVectors / kStripVectors][kSegmentCols / kDepth][kStripVectors];
  GroupScales group;
  int64_t width;
  bool has_zeros;
  int32_t zero;

  MIXEDQ_INLINE void put(int64_t slice, int vector, Vector decoded, Ints zeros) {
    if constexpr (kIsCentered) decoded = Ints(Words(decoded) - Words(zeros));
    weights[vector / kStripVectors][slice][vector % kStripVectors] = decoded;
  }

  template <int kRows = Arithmetic::kTileRows>
  __attribute__((noinline)) void multiply(const Operand* x, const Note* notes, int64_t num_rows,
                                          PanelSums* totals) const {
    for (; num_rows >= kRows; num_rows -= kRows, x += kRows * width, notes += kRows, totals += kRows) {
      for (int strip = 0; strip < kPanelVectors / kStripVectors; ++strip) multiply_tile<kRows>(strip, x, notes, totals);
    }
    if constexpr (kRows > 1) {
      if (num_rows) multiply<kRows - 1>(x, notes, num_rows, totals);
    }
  }

  template <int kRows>
  MIXEDQ_INLINE void multiply_tile(int strip, const Operand* x, const Note* notes, PanelSums* totals) const {
    constexpr int kSlices = 4;
    Tile<Arithmetic, kRows, kStripVectors> tile;
    tile.template accumulate<kSlices * kDepth>(width, [&](uint64_t col, auto& sums) MIXEDQ_LAMBDA {
      MIXEDQ_EACH(slice, kSlices) {
        const Vector* decoded = weights[strip][col / kDepth + slice];
        MIXEDQ_EACH(row, kRows)
          MIXEDQ_EACH(vector, kStripVectors) {
            sums[row][vector] =
                Arithmetic::dot(sums[row][vector], decoded[vector], x + row * width + col + slice * kDepth);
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

  template <int kRows = 1>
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
    prefetch_for_unit<kUnitBytes>(unit);
    MIXEDQ_EACH(step, kUnitCols / kStepCols) {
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
    using Decoded = DecodedSegment<Arithmetic>;
    const PanelUnits units = job.units;
    Decoded decoded;
    decoded.has_zeros = job.has_zeros, decoded.zero = Decoder::kZero;
    for_each_segment(job, job.num_rows, decoded.group,
                     [&](int64_t start, int64_t width, const Operand* x, const Note* notes) MIXEDQ_LAMBDA {
                       Ints zeros[kPanelVectors];  // in both words of a lane
                       MIXEDQ_EACH(vector, kPanelVectors) {
                         const Ints zero = job.has_zeros ? decoded.group.zeros[vector] : broadcast(Decoder::kZero);
                         zeros[vector] = zero | zero << 16;
                       }
                       for (int64_t first = 0, slice = 0; first < width;
                            first += kUnitCols, slice += kUnitCols / Decoded::kDepth) {
                         decode_unit(units.at<Decoder::kBits>(start + first),
                                     [&](int col, int vector, Vector weights) MIXEDQ_LAMBDA {
                                       decoded.put(slice + col / Decoded::kDepth, vector, weights, zeros[vector]);
                                     });
                       }
                       decoded.width = width;
                       decoded.multiply(x, notes, job.num_rows, job.sums);
                     });
  }
};

}  // namespace
}  // namespace mixedq
