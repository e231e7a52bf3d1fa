// Codes, from numerics' packed rows to the panels that problem.h describes, and back.
#include <sys/mman.h>

#include "plan.h"
#include "planes.h"
#include "threads.h"

namespace mixedq {
namespace {

constexpr int64_t kTaskCodes = 1 << 16;

// One row's part of a unit: four bytes of each line.
template <int kBits>
struct RowOfUnit {
  static constexpr int kSteps = unit_cols(kBits) / kStepCols, kLines = kSteps * kBits / 8;
  uint32_t lines[kLines] = {};

  MIXEDQ_INLINE void put(int step, uint32_t codes) {
    const int line = step * kBits / 8, shift = step * kBits % 8;
    lines[line] |= (codes & low_ones(8 - shift, 8)) << shift;
    if (shift + kBits > 8) lines[line + 1] |= (codes >> (8 - shift)) & low_ones(shift, 8);
  }

  MIXEDQ_INLINE uint64_t get(int step) const {
    const int line = step * kBits / 8, shift = step * kBits % 8;
    uint32_t codes = (lines[line] >> shift) & low_ones(8 - shift, 8);
    if (shift + kBits > 8) codes |= (lines[line + 1] & low_ones(shift, 8)) << (8 - shift);
    return codes & uint32_t(low_ones(kBits, 8));
  }

  MIXEDQ_INLINE void write(uint8_t* unit, int64_t row, bool is_integer) const {
    for (int line = 0; line < kLines; ++line, unit += kLineBytes) {
      if (is_integer) {
        store(unit + 4 * row, lines[line]);
      } else {
        store(unit + 2 * row, uint16_t(lines[line]));
        store(unit + 2 * row + kLineBytes / 2, uint16_t(lines[line] >> 16));
      }
    }
  }

  MIXEDQ_INLINE void read(const uint8_t* unit, int64_t row, bool is_integer) {
    for (int line = 0; line < kLines; ++line, unit += kLineBytes) {
      lines[line] =
          is_integer ? load<uint32_t>(unit + 4 * row)
                     : load<uint16_t>(unit + 2 * row) | uint32_t{load<uint16_t>(unit + 2 * row + kLineBytes / 2)} << 16;
    }
  }
};

// Of each lane's eight nibbles, the first four go to the low halves of its bytes and the rest to the high ones.
template <class Lanes>
MIXEDQ_INLINE Lanes interleave_nibbles(Lanes lanes) {
  const Lanes bytes = (lanes ^ lanes >> 8) & 0x0000FF00;
  lanes ^= bytes | bytes << 8;
  const Lanes nibbles = (lanes ^ lanes >> 4) & 0x00F000F0;
  return lanes ^ (nibbles | nibbles << 4);
}

// The usual panel of 4 or 8 bits has no ragged edge, and is a transpose of each row's pieces of a line.
template <class Piece, int kBits>
void transpose_panel(const uint8_t* __restrict rows, int64_t row_bytes, uint8_t* __restrict panel) {
  constexpr int kPieces = 16 / sizeof(Piece);
  typedef Piece Pieces __attribute__((vector_size(16)));
  for (int64_t byte = 0; byte < row_bytes; byte += 16, panel += 16 * kPanelRows) {
    for (int row = 0; row < kPanelRows; row += kPieces) {
      Pieces square[kPieces], next[kPieces];
#pragma GCC unroll 8
      for (int i = 0; i < kPieces; ++i) {
        square[i] = load<Pieces>(rows + (row + i) * row_bytes + byte);
        if constexpr (kBits == 4) square[i] = interleave_nibbles(square[i]);
      }
      // Interleaving the halves, once for each bit of an index, transposes the square.
#pragma GCC unroll 3
      for (int size = 1; size < kPieces; size *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < kPieces; ++i) {
          Pieces mixed;
#pragma GCC unroll 8
          for (int j = 0; j < kPieces; ++j) mixed[j] = square[i / 2 + j % 2 * kPieces / 2][i % 2 * kPieces / 2 + j / 2];
          next[i] = mixed;
        }
        std::memcpy(square, next, sizeof square);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kPieces; ++i) store(panel + (i * kPanelRows + row) * sizeof(Piece), square[i]);
    }
  }
}

// `rows` starts at the panel's first row.
template <int kBits>
void lay_out_panel(const Weight& weight, uint8_t* rows, int64_t panel) {
  using Part = RowOfUnit<kBits>;
  // The units that are being filled stay in L1.
  constexpr int64_t kUnitsAtOnce = 16384 / unit_bytes(kBits);
  const int64_t num_units = ceil_div(weight.cols, unit_cols(kBits)), row_bytes = packed_bytes(weight.cols, kBits);
  const bool is_integer = holds_integers(weight);
  const PanelUnits units(weight, 0, panel);
  if constexpr (kBits == 4 || kBits == 8) {
    if (weight.cols * kBits % 128 == 0 && (panel + 1) * kPanelRows <= weight.rows) {
      const auto transpose = is_integer ? transpose_panel<uint32_t, kBits> : transpose_panel<uint16_t, 8>;
      return transpose(rows, row_bytes, units.codes);
    }
  }
  for (int64_t first = 0; first < num_units; first += kUnitsAtOnce) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      const int64_t number = panel * kPanelRows + row, end = smaller(num_units, first + kUnitsAtOnce);
      const auto from =
          number < weight.rows ? PackedRow<kBits>{rows + row * row_bytes, weight.cols} : PackedRow<kBits>{};
      for (int64_t unit = first; unit < end; ++unit) {
        Part part;
#pragma GCC unroll 4
        for (int step = 0; step < Part::kSteps; step += 2) {
          const uint64_t codes = from.read((unit * Part::kSteps + step) >> 1);
          part.put(step, codes);
          part.put(step + 1, codes >> 32);
        }
        part.write(units.at<kBits>(unit * unit_cols(kBits)), row, is_integer);
      }
    }
  }
}

template <int kBits>
void read_row(const Weight& weight, int64_t row, PackedRow<kBits> to) {
  using Part = RowOfUnit<kBits>;
  const PanelUnits units(weight, 0, row / kPanelRows);
  for (int64_t unit = 0; unit < ceil_div(weight.cols, unit_cols(kBits)); ++unit) {
    Part part;
    part.read(units.at<kBits>(unit * unit_cols(kBits)), row % kPanelRows, holds_integers(weight));
#pragma GCC unroll 4
    for (int step = 0; step < Part::kSteps; step += 2) {
      to.write((unit * Part::kSteps + step) >> 1, part.get(step) | part.get(step + 1) << 32);
    }
  }
}

}  // namespace

// Ask for huge pages, for memory that is not yet touched. It is then faster both to fill and to stream.
MIXEDQ_EXPORT void mixedq_prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] int64_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + size) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// `packed` may be the weight's own codes, if each panel takes just the bytes that its rows did.
MIXEDQ_EXPORT Status mixedq_lay_out(const Runtime* runtime, const Weight* weight, uint8_t* packed) {
  const int64_t num_panels = ceil_div(weight->rows, kPanelRows),
                grain = ceil_div(kTaskCodes, kPanelRows * weight->cols),
                rows_bytes = kPanelRows * packed_bytes(weight->cols, weight->bits);
  int32_t failure = kOk;
  const Status status = with_width(weight->bits, [&](auto bits) {
    return for_each_item(*runtime, num_panels, grain, [&](int64_t panel) {
      uint8_t* rows = packed + panel * rows_bytes;
      if (packed != weight->codes) return lay_out_panel<bits.value>(*weight, rows, panel);
      const Buffer<uint8_t> copy(rows_bytes);
      if (!copy.items) return __atomic_store_n(&failure, kOutOfMemory, __ATOMIC_RELAXED);
      std::memcpy(copy.items, rows, rows_bytes);
      lay_out_panel<bits.value>(*weight, copy.items, panel);
    });
  });
  return status ? status : Status(failure);
}

MIXEDQ_EXPORT Status mixedq_read_rows(const Runtime* runtime, const Weight* weight, const int64_t* rows, int64_t count,
                                      uint8_t* packed) {
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] < 0 || rows[i] >= weight->rows) return kOutOfRange;
  }
  return with_width(weight->bits, [&](auto bits) {
    return for_each_item(*runtime, count, ceil_div(kTaskCodes, weight->cols), [&](int64_t i) {
      read_row<bits.value>(*weight, rows[i], {packed + i * packed_bytes(weight->cols, bits.value), weight->cols});
    });
  });
}

}  // namespace mixedq
