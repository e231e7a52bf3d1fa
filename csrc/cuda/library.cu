// The exported functions. They only queue kernels on the caller's stream, so a CUDA graph can capture them.
// Each launch function returns null, or the text of its error.

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "decode.cuh"
#include "fp8_weights.cuh"
#include "packed_weights.cuh"
#include "sort.cuh"
#include "streaming_gemm.cuh"
#include "tiled_gemm.cuh"

namespace mixedq {
namespace {

// setup.py lists the SMs that have machine code and those that have PTX, with spaces between.
constexpr const char* kMachineCodeSms = MIXEDQ_MACHINE_CODE_SMS;
constexpr const char* kPtxSms = MIXEDQ_PTX_SMS;

// A kernel has to ask for more than this.
constexpr int kPlainSharedBytes = 48 * 1024;

// The newest SM of the list that lies between `oldest` and `newest`, or zero.
int newest_listed(const char* list, int oldest, int newest) {
  int best = 0;
  for (char* end; const int sm = std::strtol(list, &end, 10); list = end) {
    if (oldest <= sm && sm <= newest) best = std::max(best, sm);
  }
  return best;
}

struct Launcher {
  int device;
  cudaStream_t stream;

  template <class Arguments>
  cudaError_t operator()(void (*kernel)(Arguments), Arguments arguments, int64_t blocks, int splits, int threads,
                         int shared_bytes, bool is_early = false) const {
    if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
    // This copy of the runtime is not torch's, so it has its own idea of the current device.
    if (const cudaError_t error = cudaSetDevice(device)) return error;
    if (shared_bytes > kPlainSharedBytes) {
      // Asking for all of it means that no launch lowers the limit under another, or under a captured graph.
      int limit;
      cudaError_t error = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
      if (!error) error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit);
      if (error) return error;
    }
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {
        dim3(blocks, splits), dim3(threads), size_t(shared_bytes), stream, &early, is_early};
    return cudaLaunchKernelEx(&config, kernel, arguments);
  }
};

template <class Source>
cudaError_t quantize(const Quantization& q, Launcher launch) {
  if (q.x.scaling == kPerToken) {
    return launch(quantize_tokens<Source>, q, q.x.m, 1, kQuantizeThreads, kQuantizeSharedBytes);
  }
  const int64_t groups = int64_t{q.x.m} * ceil_div(q.x.k, kStepCols);
  if (groups > INT_MAX) return cudaErrorInvalidConfiguration;
  return launch(quantize_groups<Source>, q, ceil_div(groups, kGroupsABlock), 1, kQuantizeThreads, 0);
}

// The most that `bytes` gives for any of the parts.
int largest_for_parts(const Problem& p, int (*bytes)(Element)) {
  int largest = 0;
  for (int i = 0; i < p.part_count; ++i) largest = std::max(largest, bytes(p.parts[i].element));
  return largest;
}

template <class Parts, class Source, class Math, int kTokens>
cudaError_t multiply_streaming(Problem p, Launcher launch) {
  using Gemm = StreamingGemm<Parts, Source, Math, kTokens>;
  if (p.depth < 1 || p.depth > Gemm::kMaxWarps || p.row_warps < 1 || p.depth % p.row_warps)
    return cudaErrorInvalidValue;
  p.warp_bytes = std::max(largest_for_parts(p, Parts::stream_bytes), int{Gemm::kMinWarpBytes});
  return launch(streaming_gemm<Parts, Source, Math, kTokens>, p, int64_t{p.tiles} * p.row_blocks, p.splits,
                p.depth * kWarpLanes, p.depth * p.warp_bytes, p.is_early);
}

template <class Parts, class Math, int kTokens, bool kGathers>
cudaError_t multiply_tiled(const Problem& p, Launcher launch) {
  using Gemm = TiledGemm<Parts, Math, kTokens, kGathers>;
  if (p.depth < 1 || p.depth > kMaxStages) return cudaErrorInvalidValue;
  return launch(tiled_gemm<Parts, Math, kTokens, kGathers>, p, int64_t{p.tiles} * p.row_blocks, p.splits,
                Gemm::kThreads, p.depth * (largest_for_parts(p, Parts::stage_bytes) + Gemm::kTokenStageBytes),
                p.is_early);
}

template <class Parts, class Source, class Math>
cudaError_t multiply_as(const Problem& p, Launcher launch) {
  if (p.tile_tokens == 8) return multiply_streaming<Parts, Source, Math, 8>(p, launch);
  if (p.tile_tokens == 16) return multiply_streaming<Parts, Source, Math, 16>(p, launch);
  if constexpr (Source::kBytes == Math::kBytes) {
    // FP8's copies leave few registers for gathering: a dense layer does without, and the largest tile has none.
    if constexpr (std::is_same_v<Parts, Fp8Parts>) {
      if (!p.routing.tile_experts) {
        if (p.tile_tokens == 32) return multiply_tiled<Parts, Math, 32, false>(p, launch);
        if (p.tile_tokens == 64) return multiply_tiled<Parts, Math, 64, false>(p, launch);
        if (p.tile_tokens == 128) return multiply_tiled<Parts, Math, 128, false>(p, launch);
      }
    }
    if (p.tile_tokens == 32) return multiply_tiled<Parts, Math, 32, true>(p, launch);
    if (p.tile_tokens == 64) return multiply_tiled<Parts, Math, 64, true>(p, launch);
  }
  return cudaErrorInvalidValue;
}

template <class Source>
cudaError_t multiply_from(const Problem& p, Launcher launch) {
  if (p.parts[0].element != kE4m3) return multiply_as<PackedParts, Source, Source>(p, launch);
  if (p.x.is_quantized) return multiply_as<Fp8Parts, Fp8, Fp8>(p, launch);
  if (p.x.scaling == kUnquantized) return multiply_as<Fp8Parts, Source, Source>(p, launch);
  return multiply_as<Fp8Parts, Source, Fp8>(p, launch);
}

cudaError_t multiply(const Problem& p, Launcher launch) {
  const cudaError_t error = p.x.dtype == kBfloat16 ? multiply_from<Bf16>(p, launch) : multiply_from<Fp16>(p, launch);
  if (error || p.splits == 1) return error;
  return launch(reduce_splits, p, int64_t{p.x.m} * ceil_div(p.n, kRunRows * kReduceThreads), 1, kReduceThreads, 0);
}

cudaError_t decode(const Decoding& d, Launcher launch) {
  const int64_t blocks = int64_t{ceil_div(d.rows, kDecodeRows)} * ceil_div(d.k, kDecodeWarps * kStepCols);
  return launch(decode_rows, d, blocks, 1, kDecodeWarps * kWarpLanes, kDecodeWarps * sizeof(DecodedRows));
}

cudaError_t sort(const Sorting& s, Launcher launch) {
  return launch(sort_pairs, s, 1, 1, kSortThreads, (s.experts + 1) * sizeof(int));
}

const char* text_of(cudaError_t error) { return error ? cudaGetErrorString(error) : nullptr; }

}  // namespace
}  // namespace mixedq

#define MIXEDQ_EXPORT extern "C" __attribute__((visibility("default")))

// The SM of the code that a driver would pick for this one, or 0 unless it has every kernel that this one can run.
// Asks no driver.
MIXEDQ_EXPORT int mixedq_cuda_runs_on(int sm) {
  using namespace mixedq;
  // Machine code runs on later SMs of its own major version, and is preferred to PTX.
  const int machine_code = newest_listed(kMachineCodeSms, sm / 10 * 10, sm);
  const int picked = machine_code ? machine_code : newest_listed(kPtxSms, 0, sm);
  const int needed = sm >= Fp8::kFirstSm ? Fp8::kFirstSm : sm >= Bf16::kFirstSm ? Bf16::kFirstSm : Fp16::kFirstSm;
  return picked >= needed ? picked : 0;
}

MIXEDQ_EXPORT const char* mixedq_cuda_quantize(const mixedq::Quantization* q, int device, cudaStream_t stream) {
  using namespace mixedq;
  return text_of(q->x.dtype == kBfloat16 ? quantize<Bf16>(*q, {device, stream}) : quantize<Fp16>(*q, {device, stream}));
}

MIXEDQ_EXPORT const char* mixedq_cuda_multiply(const mixedq::Problem* p, int device, cudaStream_t stream) {
  return mixedq::text_of(mixedq::multiply(*p, {device, stream}));
}

MIXEDQ_EXPORT const char* mixedq_cuda_decode(const mixedq::Decoding* d, int device, cudaStream_t stream) {
  return mixedq::text_of(mixedq::decode(*d, {device, stream}));
}

MIXEDQ_EXPORT const char* mixedq_cuda_sort(const mixedq::Sorting* s, int device, cudaStream_t stream) {
  return mixedq::text_of(mixedq::sort(*s, {device, stream}));
}
