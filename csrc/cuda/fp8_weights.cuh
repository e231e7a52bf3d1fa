// How the two GEMM kernels read FP8 weights. The codes are as a checkpoint stores them, and scales multiply the sums.
#pragma once

#include "panel.cuh"
#include "work.cuh"

namespace mixedq {

// Past the last row, this gives the last one's scales. Such results are never stored.
__device__ __forceinline__ ScaleRun fp8_scales(const Part& part, int stack_index, int row) {
  const int64_t line =
      int64_t{stack_index} * ceil_div(part.n, part.block_rows) + min(row, part.n - 1) / part.block_rows;
  return {reinterpret_cast<const float*>(part.scales) + line * part.scale_cols, part.scale_cols > 1};
}

__device__ __forceinline__ const uint8_t* fp8_codes(const Work& work) {
  return work.part().codes + int64_t{work.stack_index} * work.part().n * work.p.x.k;
}

template <class Math>
struct Fp8Fragment {
  Fragment<Math> codes;
  float2 row_scales;

  // The tensor cores start from zero at each step: their own accumulator is narrower than fp32.
  __device__ __forceinline__ void accumulate(float (&sums)[4], const Share<Math>& tokens, float2 token_scales) const {
    float products[4] = {};
    codes.accumulate(products, tokens);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float scale = i / 2 ? row_scales.y : row_scales.x;
      if constexpr (kIsFp8<Math>) scale *= i % 2 ? token_scales.y : token_scales.x;
      sums[i] = fmaf(products[i], scale, sums[i]);
    }
  }
};

// One step of a lane's rows.
template <class Math, int kLaneRows>
struct Fp8Step {
  Share<Fp8> codes[kLaneRows];
  float scales[kLaneRows];

  template <bool kIsReused>
  __device__ __forceinline__ Fp8Fragment<Math> fragment(int row_tile) const {
    const Share<Fp8>&upper = codes[2 * row_tile], &lower = codes[2 * row_tile + 1];
    Fp8Fragment<Math> result;
    result.row_scales = {scales[2 * row_tile], scales[2 * row_tile + 1]};
#pragma unroll
    for (int i = 0; i < Fragment<Math>::kMmas; ++i) {
      uint32_t(&a)[4] = result.codes.operands[i];
      if constexpr (kIsFp8<Math>) {
        // An MMA reads four adjacent registers. ptxas gathers loaded words anew for every use, four moves an MMA,
        // but leaves the results of arithmetic where they are. It cannot know that blockIdx.z is always zero.
        const uint32_t zero = kIsReused && kHasFp8Mma ? blockIdx.z : 0;
        a[0] = upper.words[2 * i] ^ zero, a[1] = lower.words[2 * i] ^ zero;
        a[2] = upper.words[2 * i + 1] ^ zero, a[3] = lower.words[2 * i + 1] ^ zero;
      } else {
        a[0] = Math::template decode<0>(upper.words[i]), a[1] = Math::template decode<0>(lower.words[i]);
        a[2] = Math::template decode<1>(upper.words[i]), a[3] = Math::template decode<1>(lower.words[i]);
      }
    }
    return result;
  }
};

template <class Math>
struct Fp8Weights {
  static __device__ __forceinline__ float gain() { return Math::kGain; }

  // A warp's rows in the streaming kernel. They go from global memory straight to registers, one step ahead.
  template <int kLaneRows>
  class Stream {
   public:
    using Step = Fp8Step<Math, kLaneRows>;

    __device__ __forceinline__ Stream(const Work& work, int first_row, Steps steps, uint8_t*) : steps_(steps) {
      const int quad = threadIdx.x % kWarpLanes / kQuadLanes, first_col = threadIdx.x % kQuadLanes * kPieceCols;
      const Part& part = work.part();
      cols_left_ = work.p.x.k - first_col;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        // Past the last row they repeat it, which costs no traffic.
        const int row = first_row + quad * kLaneRows + i;
        codes_[i] = kept(fp8_codes(work) + int64_t{min(row, part.n - 1)} * work.p.x.k + first_col);
        scales_[i] = fp8_scales(part, work.stack_index, row);
      }
      held_ = load(steps.first);
    }

    __device__ __forceinline__ Step take(int step) {
      const Step taken = held_;
      held_ = load(step + steps_.stride);
      return taken;
    }

   private:
    __device__ __forceinline__ Step load(int step) const {
      const bool is_wanted = step < steps_.end;
      Step loaded;
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
        for (int piece = 0; piece < kLanePieces; ++piece) {
          const int col = InterleavedPieces::piece(0, piece) * kPieceCols;
          const bool is_inside = is_wanted && step * kStepCols + col < cols_left_;
          const uint8_t* source = codes_[i] + uint64_t{uint32_t(step)} * kStepCols + col;
          loaded.codes[i].set_chunk(piece, is_inside ? load_once(source) : uint4{});
        }
        loaded.scales[i] = is_wanted ? __ldg(scales_[i].at(step)) : 0.0f;
      }
      return loaded;
    }

    Steps steps_;
    int cols_left_;
    const uint8_t* codes_[kLaneRows];
    ScaleRun scales_[kLaneRows];
    Step held_;
  };

  using Codes = Panel<Fp8, InterleavedPieces, kTileRows, kRunRows>;

  // Each row has its own copy of its scale, so one kernel serves every height of block.
  struct Stage {
    alignas(kChunkBytes) uint8_t codes[Codes::kBytes];
    float scales[kTileRows];
  };

  // A thread's part in bringing a tile's rows to the tiled kernel's stages.
  template <int kThreads>
  class Tile {
   public:
    static_assert(kThreads >= kTileRows, "a thread copies at most one scale");

    __device__ __forceinline__ explicit Tile(const Work& work)
        : codes_(fp8_codes(work), work.p.x.k, work.p.x.k,
                 [&](int line) { return work.first_row + line < work.part().n ? work.first_row + line : -1; }),
          scales_(fp8_scales(work.part(), work.stack_index, work.first_row + threadIdx.x)) {}

    __device__ __forceinline__ void start(Stage& stage, int step) const {
      codes_.start(stage.codes, step);
      if (threadIdx.x < kTileRows) copy_async<4>(&stage.scales[threadIdx.x], scales_.at(step), true);
    }

    __device__ __forceinline__ void fetch(int step) {
      codes_.fetch(step);
      if (threadIdx.x < kTileRows) held_scale_ = __ldg(scales_.at(step));
    }

    __device__ __forceinline__ void put(Stage& stage, int) const {
      codes_.put(stage.codes);
      if (threadIdx.x < kTileRows) stage.scales[threadIdx.x] = held_scale_;
    }

    __device__ __forceinline__ Fp8Step<Math, kRunRows> read(const Stage& stage, int lane_row) const {
      const float4 scales = *reinterpret_cast<const float4*>(&stage.scales[lane_row]);
      const auto row = [&](int i) { return Codes::read(stage.codes, lane_row, i); };
      return {{row(0), row(1), row(2), row(3)}, {scales.x, scales.y, scales.z, scales.w}};
    }

   private:
    PanelCopy<Codes, kThreads, false> codes_;
    ScaleRun scales_;
    float held_scale_;
  };
};

// What the GEMM kernels need to know of a launch whose parts are all FP8.
struct Fp8Parts {
  using Pieces = InterleavedPieces;

  // Every warp reads the whole input, so more tokens take more rows: the input's traffic stays below the weight's.
  static __host__ __device__ constexpr int streamed_rows(int tokens) { return 2 * tokens; }
  static __host__ __device__ constexpr int max_streaming_warps(int tokens) { return 128 / tokens; }
  static __host__ __device__ constexpr int warp_tokens(int tokens) { return tokens == 128 ? 64 : 32; }
  static int stream_bytes(Element) { return 0; }
  static int stage_bytes(Element) { return sizeof(Fp8Weights<Fp8>::Stage); }

  template <class Math, class Body>
  static __device__ __forceinline__ float with_weights(const Part&, Body body) {
    return body(Tag<Fp8Weights<Math>>());
  }

  static __device__ __forceinline__ float row_factor(const Work&, int) { return 1.0f; }
};

}  // namespace mixedq
