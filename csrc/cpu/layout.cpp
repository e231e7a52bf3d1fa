// Codes, from numerics' packed rows to the panels that problem.h describes, and back.
#include <sys/mman.h>

#include <utility>

#include "plan.h"
#include "planes.h"
#include "threads.h"

namespace mixedq {
namespace {

constexpr int64_t kTaskCodes = 1 << 16;

// A word of each of four rows.
typedef uint32_t FourRows __attribute__((vector_size(16)));

// One row's part of a unit: four bytes of each line. With `FourRows`, each lane is a row.
template <int kBits, class Word = uint32_t>
struct RowOfUnit {
  static constexpr int kSteps = unit_cols(kBits) / kStepCols, kLines = kSteps * kBits / 8;
  Word lines[kLines] = {};

  MIXEDQ_INLINE void put(int step, Word codes) {
#pragma GCC unroll 8
    for (int bit = 0; bit < kBits; ++bit) {
      const Piece piece = piece_at(kBits, step, bit);
      if (piece.width) lines[piece.line] |= (codes & uint32_t(low_ones(piece.width, 8) << bit)) << (piece.shift - bit);
    }
  }

  MIXEDQ_INLINE uint64_t get(int step) const {
    uint32_t codes = 0;
#pragma GCC unroll 8
    for (int bit = 0; bit < kBits; ++bit) {
      const Piece piece = piece_at(kBits, step, bit);
      if (piece.width) codes |= (lines[piece.line] >> (piece.shift - bit)) & low_ones(piece.width, 8) << bit;
    }
    return codes;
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

// The lanes of two vectors in turn, from lane `kFirst` of each.
template <int kFirst, class Vector, int... kLane>
MIXEDQ_INLINE Vector interleaved(Vector even, Vector odd, std::integer_sequence<int, kLane...>) {
  return MIXEDQ_SHUFFLE(even, odd, (kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...);
}

// Call `body(row, start)` for a panel's rows `kRows` at a time, and their `length` in steps of `kStep`. Rows are often
// a power of two apart and so compete for a cache set: each few are read for `kStretch` before the next.
template <int kRows, int kStep, int kStretch, class Body>
MIXEDQ_INLINE void for_each_square(int64_t length, Body body) {
  for (int64_t first = 0; first < length; first += kStretch) {
    const int64_t end = smaller(length, first + kStretch);
    for (int row = 0; row < kPanelRows; row += kRows) {
      for (int64_t start = first; start < end; start += kStep) body(row, start);
    }
  }
}

// The usual panel of 4 or 8 bits has no ragged edge, and is a transpose of each row's chunks of a line.
template <class Chunk, int kBits>
void transpose_panel(const uint8_t* __restrict rows, int64_t row_bytes, uint8_t* __restrict panel) {
  constexpr int kChunks = 16 / sizeof(Chunk);
  typedef Chunk Chunks __attribute__((vector_size(16)));
  for_each_square<kChunks, 16, 256>(row_bytes, [&](int row, int64_t byte) {
    Chunks square[kChunks], next[kChunks];
#pragma GCC unroll 8
    for (int i = 0; i < kChunks; ++i) {
      square[i] = load<Chunks>(rows + (row + i) * row_bytes + byte);
      if constexpr (kBits == 4) square[i] = interleave_nibbles(square[i]);
    }
    // Interleaving the halves, once for each bit of an index, transposes the square.
#pragma GCC unroll 3
    for (int size = 1; size < kChunks; size *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kChunks / 2; ++i) {
        constexpr std::make_integer_sequence<int, kChunks> lanes;
        next[2 * i] = interleaved<0>(square[i], square[i + kChunks / 2], lanes);
        next[2 * i + 1] = interleaved<kChunks / 2>(square[i], square[i + kChunks / 2], lanes);
      }
      std::memcpy(square, next, sizeof square);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kChunks; ++i)
      store(panel + byte * kPanelRows + (i * kPanelRows + row) * sizeof(Chunk), square[i]);
  });
}

// Exchange the bits of `mask` with those `distance` above them.
MIXEDQ_INLINE FourRows swapped(FourRows words, uint32_t mask, int distance) {
  const FourRows change = (words ^ words >> distance) & mask;
  return words ^ change ^ change << distance;
}

// One plane of 32 columns of four rows. Its words are shuffled so that each byte holds one column of several steps.
template <int kWidth>
struct PlaneOfRows {
  FourRows words[kWidth];

  MIXEDQ_INLINE PlaneOfRows(const uint8_t* from, int64_t row_bytes) {
#pragma GCC unroll 4
    for (int i = 0; i < kWidth; ++i, from += 4) {
      const auto of_row = [&](int row) { return load<uint32_t>(from + row * row_bytes); };
      FourRows word = {of_row(0), of_row(1), of_row(2), of_row(3)};
      if constexpr (kWidth == 4) word = interleave_nibbles(word);
      if constexpr (kWidth == 2) word = swapped(swapped(word, 0x00CC00CC, 6), 0x0000F0F0, 12);
      if constexpr (kWidth == 1) {
        word = swapped(swapped(swapped(swapped(word, 0x22222222, 1), 0x0A0A0A0A, 3), 0x00CC00CC, 6), 0x0000F0F0, 12);
      }
      words[i] = word;
    }
  }

  // The step's four values, one in each byte.
  MIXEDQ_INLINE FourRows at(int step) const {
    constexpr int kWordSteps = 8 / kWidth;
    return words[step / kWordSteps] >> (step % kWordSteps * kWidth) & uint32_t(low_ones(kWidth, 8));
  }
};

// The usual panel of other widths, four rows at a time.
template <int kBits>
void regroup_panel(const uint8_t* rows, int64_t cols, bool is_integer, const PanelUnits units) {
  using Part = RowOfUnit<kBits, FourRows>;
  const int64_t octets = cols / 8, row_bytes = octets * kBits;
  for_each_square<4, 4, 64>(octets, [&](int row, int64_t octet) {
    const uint8_t* from = rows + row * row_bytes;
    FourRows codes[8] = {};
    const auto add_plane = [&](auto width, int shift) __attribute__((always_inline)) {
      const PlaneOfRows<width.value> plane(from + octets * shift + octet * width.value, row_bytes);
#pragma GCC unroll 8
      for (int step = 0; step < 8; ++step) codes[step] |= plane.at(step) << shift;
    };
    if constexpr ((kBits & 4) != 0) add_plane(Width<4>{}, 0);
    if constexpr ((kBits & 2) != 0) add_plane(Width<2>{}, kBits & 4);
    if constexpr ((kBits & 1) != 0) add_plane(Width<1>{}, kBits & 6);
#pragma GCC unroll 2
    for (int first = 0; first < 8; first += Part::kSteps) {
      Part part;
#pragma GCC unroll 8
      for (int step = 0; step < Part::kSteps; ++step) part.put(step, codes[first + step]);
      uint8_t* to = units.at<kBits>(8 * octet + first * kStepCols);
#pragma GCC unroll 8
      for (int line = 0; line < Part::kLines; ++line, to += kLineBytes) {
        typedef uint16_t Pairs __attribute__((vector_size(8)));
        if (is_integer) {
          store(to + 4 * row, part.lines[line]);
        } else {
          store(to + 2 * row, __builtin_convertvector(part.lines[line], Pairs));
          store(to + 2 * row + kLineBytes / 2, __builtin_convertvector(part.lines[line] >> 16, Pairs));
        }
      }
    }
  });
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
  } else if (weight.cols % 32 == 0 && (panel + 1) * kPanelRows <= weight.rows) {
    return regroup_panel<kBits>(rows, weight.cols, is_integer, units);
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
          part.put(step, uint32_t(codes));
          part.put(step + 1, uint32_t(codes >> 32));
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
