// One step of a tile in shared memory: its layout, and the copies that fill it.
#pragma once

#include "output.cuh"
#include "step.cuh"

namespace mixedq {

// `kLines` rows or tokens by 128 columns. Neighbouring quads read lines that are `kQuadLines` apart.
template <class Format, int kLines, int kQuadLines>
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
        const int chunk = chunk_of_share<Format>(lane % kQuadLanes, index);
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
      const uint8_t* source = panel + offset(line, chunk_of_share<Format>(threadIdx.x % kQuadLanes, i));
      share.set_chunk(i, *reinterpret_cast<const uint4*>(source + skip * kLineBytes));
    }
    return share;
  }
};

// A thread's part in copying a panel. Neighbouring threads take neighbouring chunks, so whole cache lines are read.
template <class Layout, int kThreads>
class PanelCopy {
 public:
  static constexpr int kSweepLines = kThreads / Layout::kLineChunks;
  static constexpr int kSweeps = Layout::kBytes / (kThreads * kChunkBytes);
  static_assert(kSweepLines % Layout::kPeriod == 0 && Layout::kBytes % (kThreads * kChunkBytes) == 0);

  __device__ __forceinline__ PanelCopy(const uint8_t* matrix, int64_t stride, int first_line, int lines, int cols) {
    const int line = threadIdx.x / Layout::kLineChunks, chunk = threadIdx.x % Layout::kLineChunks;
    source_ = matrix + (first_line + line) * stride + chunk * kChunkBytes;
    sweep_bytes_ = kSweepLines * stride;
    target_ = Layout::offset(line, chunk);
    lines_left_ = lines - first_line - line;
    cols_left_ = cols - chunk * (kStepCols / Layout::kLineChunks);
  }

  __device__ __forceinline__ void start(uint8_t* panel, int step) const {
    const uint8_t* source = source_ + step * Layout::kLineBytes;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep, source += sweep_bytes_) {
      copy_async<kChunkBytes>(target(panel, sweep), source, is_inside(step, sweep));
    }
  }

  // With no asynchronous copy, chunks wait in registers between these two.
  __device__ __forceinline__ void fetch(int step) {
    const uint8_t* source = source_ + step * Layout::kLineBytes;
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep, source += sweep_bytes_) {
      held_[sweep] = load_chunk(source, is_inside(step, sweep));
    }
  }

  __device__ __forceinline__ void put(uint8_t* panel) const {
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) *reinterpret_cast<uint4*>(target(panel, sweep)) = held_[sweep];
  }

 private:
  __device__ __forceinline__ uint8_t* target(uint8_t* panel, int sweep) const {
    return panel + target_ + sweep * kSweepLines * Layout::kLineBytes;
  }

  __device__ __forceinline__ bool is_inside(int step, int sweep) const {
    return sweep * kSweepLines < lines_left_ && step * kStepCols < cols_left_;
  }

  const uint8_t* source_;
  int64_t sweep_bytes_;
  int target_, lines_left_, cols_left_;
  uint4 held_[kSweeps];
};

constexpr int kTileRows = 128;

// Each row and token has its own copy of its scale, so one kernel serves every height of block.
template <class Math, int kTokens>
struct Stage {
  using Codes = Panel<Fp8, kTileRows, kRunRows>;
  using Tokens = Panel<Math, kTokens, 1>;

  alignas(kChunkBytes) uint8_t codes[Codes::kBytes];
  uint8_t tokens[Tokens::kBytes];
  float row_scales[kTileRows];
  float token_scales[kTokens];
};

template <class Math, int kTokens, int kThreads>
class StageCopy {
 public:
  using Target = Stage<Math, kTokens>;
  static_assert(kThreads >= kTileRows && kThreads >= kTokens, "a thread copies at most one scale of each kind");
  static_assert(sizeof(Target) % 128 == 0, "every stage starts at the first bank");

  __device__ __forceinline__ StageCopy(const Problem& p, int first_token, int first_row)
      : codes_(p.codes, p.x.k, first_row, p.n, p.x.k),
        tokens_(p.x.values, p.x.row_bytes, first_token, p.x.m, p.x.k),
        row_scales_(scales_of_row(p, first_row + threadIdx.x)),
        token_scales_(scales_of_token(p.x, first_token + threadIdx.x)) {}

  __device__ __forceinline__ void start(Target& stage, int step) const {
    codes_.start(stage.codes, step);
    tokens_.start(stage.tokens, step);
    const int line = threadIdx.x;
    if (line < kTileRows) copy_async<4>(&stage.row_scales[line], row_scales_.at(step), true);
    if (kIsFp8<Math> && line < kTokens) copy_async<4>(&stage.token_scales[line], token_scales_.at(step), true);
  }

  __device__ __forceinline__ void fetch(int step) {
    static_assert(!kIsFp8<Math>, "every SM with FP8 has asynchronous copies");
    codes_.fetch(step);
    tokens_.fetch(step);
    if (threadIdx.x < kTileRows) held_scale_ = __ldg(row_scales_.at(step));
  }

  __device__ __forceinline__ void put(Target& stage) const {
    codes_.put(stage.codes);
    tokens_.put(stage.tokens);
    if (threadIdx.x < kTileRows) stage.row_scales[threadIdx.x] = held_scale_;
  }

 private:
  PanelCopy<typename Target::Codes, kThreads> codes_;
  PanelCopy<typename Target::Tokens, kThreads> tokens_;
  ScaleRun row_scales_, token_scales_;
  float held_scale_;
};

}  // namespace mixedq
