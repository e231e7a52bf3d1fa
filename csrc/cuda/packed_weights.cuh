// How the two GEMM kernels read weights in lane order. They are scaled as they are decoded.
//
// A lane copies its own codes to shared memory and reads them back, so the weights need no barrier. Unlike loads into
// registers, such copies can run several steps ahead at no cost.
#pragma once

#include <type_traits>

#include "codes.cuh"
#include "panel.cuh"
#include "work.cuh"

namespace mixedq {

// One step of a warp's 32 rows in shared memory.
template <int kBits>
struct Slot {
  uint4 codes[kBits][kWarpLanes];
  // Everything of a lane's is 16 bytes from the next lane's, so one register addresses it all.
  struct alignas(16) {
    uint2 scales, zeros;
  } group[kWarpLanes], wide[kWarpLanes];  // of `wide`, only `scales` is used: the rest of four fp32 ones
};

__host__ __device__ constexpr int slot_bytes(int bits) { return kWarpLanes * (bits + 2) * kChunkBytes; }

// A warp of the streaming kernel keeps at least 4 KiB of codes in flight.
__host__ __device__ constexpr int streamed_slots(int bits) { return bits < 4 ? ceil_div(8, bits) : 2; }

// SM75 has no asynchronous copy, and relies on other warps to hide this load.
template <class T>
__device__ __forceinline__ void copy_to_slot(T& target, const void* source, bool is_wanted = true) {
  if constexpr (kSm < kFirstAsyncCopySm) {
    if (is_wanted) target = __ldg(static_cast<const T*>(source));
  } else if constexpr (sizeof(T) == kChunkBytes) {
    copy_async<sizeof(T)>(&target, source, true);
  } else {
    copy_async_if<sizeof(T)>(&target, source, is_wanted);
  }
}

template <class Math, class Codes>
struct PackedWeights {
  static constexpr int kBits = Codes::kBits;
  using Decoder = typename Codes::template Decoder<Math>;
  static_assert(sizeof(Slot<kBits>) == slot_bytes(kBits));

  static __device__ __forceinline__ float gain() { return Decoder::gain(); }

  // One step of a lane's rows.
  struct Step {
    uint32_t words[kRunRows][kBits];
    Decoder decoder;

    template <bool kIsReused>
    __device__ __forceinline__ Fragment<Math> fragment(int row_tile) const {
      Fragment<Math> result;
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; ++i) {
        const int row = 2 * row_tile + i % 2;
        result.operands[i / 4][i % 4] = decoder.weights(words[row], row, i / 2);
      }
      return result;
    }
  };

  // A lane's view of one tile of 32 rows.
  class Reader {
   public:
    // A tile past the last repeats it. Its results are never stored.
    __device__ __forceinline__ Reader(const Work& work, int first_row) {
      const Part& part = work.part();
      const int quad = lane_ / kQuadLanes, tiles = ceil_div(part.n, kLaneOrderRows);
      const int64_t tile = int64_t{work.stack_index} * tiles + min(first_row / kLaneOrderRows, tiles - 1);
      codes_ = kept(part.codes + tile * ceil_div(work.p.x.k, kStepCols) * kStepBytes + lane_ * kChunkBytes);
      group_shift_ = kept(part.group_shift);
      has_scales_ = part.group_shift != kWholeRow;
      has_zeros_ = kept(int(part.zeros != nullptr));
      scale_dtype_ = has_scales_ ? part.scale_dtype : Math::kDtype;
      const int scale_bytes = Codes::kIsInteger ? bytes_of(scale_dtype_) : 1;
      group_bytes_ = kept(kLaneOrderRows * scale_bytes);
      scales_ = kept(part.scales + tile * part.scale_cols * group_bytes_ + quad * kRunRows * scale_bytes);
      first_zero_bit_ = kept(quad * kRunRows * kBits);
      zeros_ =
          kept(reinterpret_cast<const uint8_t*>(part.zeros + tile * part.scale_cols * kBits + first_zero_bit_ / 32));
      zeros_straddle_ = has_zeros_ && first_zero_bit_ % 32 + kRunRows * kBits > 32;
      first_col_ = kept(AdjacentPieces::piece(lane_ % kQuadLanes, 0) * kPieceCols);
    }

    __device__ __forceinline__ void copy(Slot<kBits>& slot, uint32_t step) const {
      const uint8_t* codes = codes_ + uint64_t{step} * kStepBytes;
#pragma unroll
      for (int i = 0; i < kBits; ++i) copy_to_slot(slot.codes[i][lane_], codes + i * sizeof(slot.codes[i]));
      const uint32_t group = (step * kStepCols + first_col_) >> group_shift_;
      const uint8_t* scales = scales_ + uint64_t{group} * group_bytes_;
      if constexpr (Codes::kIsInteger) {
        const uint8_t* zeros = zeros_ + uint64_t{group} * (kBits * sizeof(uint32_t));
        copy_to_slot(slot.group[lane_].scales, scales, has_scales_);
        copy_to_slot(slot.wide[lane_].scales, scales + sizeof(uint2), scale_dtype_ == kFloat32);
        copy_to_slot(slot.group[lane_].zeros.x, zeros, has_zeros_);
        if constexpr (kMayStraddle) copy_to_slot(slot.group[lane_].zeros.y, zeros + sizeof(uint32_t), zeros_straddle_);
      } else {
        copy_to_slot(slot.group[lane_].scales.x, scales);
        if constexpr (kHasTwoGroups)
          copy_to_slot(slot.group[lane_].scales.y, scales_ + uint64_t{group ^ 1} * group_bytes_);
      }
    }

    __device__ __forceinline__ Step read(const Slot<kBits>& slot) const {
      RawScales raw = {slot.group[lane_].scales, slot.wide[lane_].scales, kMidpoints};
      if constexpr (Codes::kIsInteger) {
        if (!has_scales_) raw.first = {power_pair<Math>(0), power_pair<Math>(0)};
        const uint2 zeros = slot.group[lane_].zeros;
        if (has_zeros_) raw.zeros = __funnelshift_r(zeros.x, kMayStraddle ? zeros.y : 0, first_zero_bit_);
      }
      Step step = {{}, Decoder(raw, scale_dtype_)};
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        const uint4 chunk = slot.codes[i][lane_];
        step.words[0][i] = chunk.x, step.words[1][i] = chunk.y, step.words[2][i] = chunk.z, step.words[3][i] = chunk.w;
      }
      return step;
    }

   private:
    static constexpr int kStepBytes = kBits * kWarpLanes * kChunkBytes;
    static constexpr bool kHasTwoGroups = std::is_same_v<Codes, Fp4<kNvfp4>>, kMayStraddle = 32 % (kRunRows * kBits);
    // Four zero points that each stand in the middle of the codes' range.
    static constexpr uint32_t kMidpoints = (1u | 1u << kBits | 1u << 2 * kBits | 1u << 3 * kBits) << (kBits - 1);

    const uint32_t lane_ = kept(threadIdx.x % kWarpLanes);
    const uint8_t *codes_, *scales_, *zeros_;
    uint32_t first_col_, group_shift_, group_bytes_, first_zero_bit_;
    Dtype scale_dtype_;
    bool has_scales_, has_zeros_, zeros_straddle_;
  };

  // A warp's rows in the streaming kernel, through a ring of its own.
  template <int kLaneRows>
  class Stream {
   public:
    static_assert(kLaneRows == kRunRows);

    // Groups are committed even when empty, so that the count of pending ones holds to the end.
    __device__ __forceinline__ Stream(const Work& work, int first_row, Steps steps, uint8_t* shared)
        : reader_(work, first_row), steps_(steps), ring_(reinterpret_cast<Slot<kBits>*>(shared)) {
#pragma unroll 1
      for (int ahead = 0; ahead < kSlots; ++ahead) request(ring_[ahead], steps.first + ahead * steps.stride);
    }

    __device__ __forceinline__ Step take(int step) {
      if constexpr (kSm >= kFirstAsyncCopySm) wait_for_copies<kSlots - 1>();
      const Step taken = reader_.read(ring_[oldest_]);
      request(ring_[oldest_], step + kSlots * steps_.stride);
      oldest_ = kSlots == 2 ? oldest_ ^ 1 : oldest_ + 1 == kSlots ? 0 : oldest_ + 1;
      return taken;
    }

   private:
    static constexpr int kSlots = streamed_slots(kBits);

    __device__ __forceinline__ void request(Slot<kBits>& slot, int step) const {
      if (step < steps_.end) reader_.copy(slot, step);
      if constexpr (kSm >= kFirstAsyncCopySm) commit_copies();
    }

    Reader reader_;
    Steps steps_;
    Slot<kBits>* ring_;
    int oldest_ = 0;
  };

  struct Stage {
    Slot<kBits> slots[kTileRows / kLaneOrderRows];
  };

  // A warp's rows in the tiled kernel.
  template <int kThreads>
  class Tile {
   public:
    static_assert(kThreads == kTileRows, "each row is decoded by one warp");

    __device__ __forceinline__ explicit Tile(const Work& work)
        : reader_(work, work.first_row + warp() * kLaneOrderRows) {}
    __device__ __forceinline__ void start(Stage& stage, int step) const { reader_.copy(stage.slots[warp()], step); }
    __device__ __forceinline__ void fetch(int) const {}
    __device__ __forceinline__ void put(Stage& stage, int step) const { start(stage, step); }
    __device__ __forceinline__ Step read(const Stage& stage, int) const { return reader_.read(stage.slots[warp()]); }

   private:
    static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpLanes; }

    Reader reader_;
  };
};

// What the GEMM kernels need to know of a launch whose parts are in lane order. One kernel holds a loop for every type
// of code, so a layer's parts can differ, and a mixed layer runs the very code that was checked for each of them.
struct PackedParts {
  using Pieces = AdjacentPieces;

  static __host__ __device__ constexpr int streamed_rows(int) { return kLaneOrderRows; }
  static __host__ __device__ constexpr int max_streaming_warps(int) { return 16; }
  static __host__ __device__ constexpr int warp_tokens(int tokens) { return tokens; }
  static int stream_bytes(Element element) { return streamed_slots(bits_of(element)) * slot_bytes(bits_of(element)); }
  static int stage_bytes(Element element) { return kTileRows / kLaneOrderRows * slot_bytes(bits_of(element)); }

  template <class Math, class Body>
  static __device__ __forceinline__ float with_weights(const Part& part, Body body) {
    return with_codes(part.element,
                      [&](auto tag) { return body(Tag<PackedWeights<Math, typename decltype(tag)::Type>>()); });
  }

  static __device__ __forceinline__ float row_factor(const Work& work, int row) {
    return whole_row_scale(work.part(), work.stack_index, row);
  }
};

}  // namespace mixedq
