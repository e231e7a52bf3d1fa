// One step of a tile's rows or tokens in shared memory: its layout, and the copies that fill it.
#pragma once

#include "step.cuh"

namespace mixedq {

constexpr int kTileRows = 128;

// `kLines` rows or tokens by 128 columns. Neighbouring quads read lines that are `kQuadLines` apart.
template <class Format, class Pieces, int kLines, int kQuadLines>
struct Panel {
  static constexpr int kLineChunks = kStepCols * Format::kBytes / kChunkBytes;
  static constexpr int kLineBytes = kLineChunks * kChunkBytes, kBytes = kLines * kLineBytes;
  // The layout repeats after this many lines.
  static constexpr int kPeriod = 2 * kQuadLines;

  // Shared memory serves 16-byte loads two quads at a time. Odd quads' chunks move to the banks that even ones skip.
  static __host__ __device__ constexpr int offset(int line, int chunk) {
    const int flip = line / kQuadLines % 2 * (kIsFp8<Format> ? kQuadLanes : 1);
    return line * kLineBytes + (chunk ^ flip) * kChunkBytes;
  }

  static __host__ __device__ constexpr bool has_no_bank_conflicts() {
    for (int index = 0; index < kLanePieces * Format::kBytes; ++index) {
      int banks = 0;
      for (int lane = 0; lane < 2 * kQuadLanes; ++lane) {
        const int chunk = chunk_of_share<Format, Pieces>(lane % kQuadLanes, index);
        banks |= 1 << offset(lane / kQuadLanes * kQuadLines, chunk) / kChunkBytes % 8;
      }
      if (banks != 0xFF) return false;
    }
    return true;
  }

  // Reads a share of line `line + skip`. A constant `skip` that keeps the layout becomes part of the instruction.
  static __device__ __forceinline__ Share<Format> read(const uint8_t* panel, uint32_t line, int skip) {
    static_assert(has_no_bank_conflicts());
    Share<Format> share;
#pragma unroll
    for (int i = 0; i < kLanePieces * Format::kBytes; ++i) {
      const uint8_t* source = panel + offset(line, chunk_of_share<Format, Pieces>(threadIdx.x % kQuadLanes, i));
      share.set_chunk(i, *reinterpret_cast<const uint4*>(source + skip * kLineBytes));
    }
    return share;
  }
};

// A thread's part in copying a panel. Neighbouring threads take neighbouring chunks, so whole cache lines are read.
// With `kGathers`, the panel's lines can be any rows of the matrix, which takes a register for each sweep.
template <class Layout, int kThreads, bool kGathers>
class PanelCopy {
 public:
  static constexpr int kSweepLines = kThreads / Layout::kLineChunks;
  static constexpr int kSweeps = Layout::kBytes / (kThreads * kChunkBytes);
  static_assert(kSweepLines % Layout::kPeriod == 0 && Layout::kBytes % (kThreads * kChunkBytes) == 0);

  // `source_line` gives the matrix's row for a line of the panel, or -1 for those past the last.
  template <class SourceLine>
  __device__ __forceinline__ PanelCopy(const uint8_t* matrix, int64_t stride, int cols, SourceLine source_line) {
    const int line = threadIdx.x / Layout::kLineChunks, chunk = threadIdx.x % Layout::kLineChunks;
    target_ = Layout::offset(line, chunk);
    cols_left_ = cols - chunk * (kStepCols / Layout::kLineChunks);
    first_ = matrix + (kGathers ? 0 : max(source_line(line), 0)) * stride + chunk * kChunkBytes;
    sweep_bytes_ = kSweepLines * stride;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      const int row = source_line(line + sweep * kSweepLines);
      offsets_[sweep] = max(row, 0) * (stride / kChunkBytes);
      taken_sweeps_ += row >= 0;
    }
  }

  __device__ __forceinline__ void start(uint8_t* panel, int step) const {
    for_each_chunk(step, [&](int sweep, const uint8_t* source, bool is_inside) {
      copy_async<kChunkBytes>(target(panel, sweep), source, is_inside);
    });
  }

  // With no asynchronous copy, chunks wait in registers between these two.
  __device__ __forceinline__ void fetch(int step) {
    for_each_chunk(step, [&](int sweep, const uint8_t* source, bool is_inside) {
      held_[sweep] = load_chunk(source, is_inside);
    });
  }

  __device__ __forceinline__ void put(uint8_t* panel) const {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) *reinterpret_cast<uint4*>(target(panel, sweep)) = held_[sweep];
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each_chunk(int step, Body body) const {
    const uint8_t* source = first_ + uint64_t{uint32_t(step)} * Layout::kLineBytes;
    const int taken = step * kStepCols < cols_left_ ? taken_sweeps_ : 0;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      body(sweep, kGathers ? source + uint64_t{offsets_[sweep]} * kChunkBytes : source, sweep < taken);
      if constexpr (!kGathers) source = source + sweep_bytes_;
    }
  }

  __device__ __forceinline__ uint8_t* target(uint8_t* panel, int sweep) const {
    return panel + target_ + sweep * kSweepLines * Layout::kLineBytes;
  }

  const uint8_t* first_;
  int64_t sweep_bytes_;
  uint32_t offsets_[kSweeps];  // in chunks, so the rows lie within 64 GiB
  int target_, cols_left_, taken_sweeps_ = 0;
  uint4 held_[kSweeps];
};

}  // namespace mixedq
