// The exported functions. They only queue kernels on the caller's stream, so a CUDA graph can capture them.
// Each launch function returns null, or the text of its error.

#include <algorithm>
#include <climits>
#include <cstdlib>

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
                         int shared_bytes) const {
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
    void* pointers[] = {&arguments};
    return cudaLaunchKernel(kernel, dim3(blocks, splits), dim3(threads), pointers, shared_bytes, stream);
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

template <class Source, class Math, int kTokens>
cudaError_t multiply_streaming(const Problem& p, Launcher launch) {
  using Gemm = StreamingGemm<Source, Math, kTokens>;
  if (p.depth < Gemm::kMinWarps || p.depth > Gemm::kMaxWarps) return cudaErrorInvalidValue;
  const int64_t blocks = int64_t{ceil_div(p.x.m, kTokens)} * ceil_div(p.n, Gemm::kRows);
  return launch(streaming_gemm<Source, Math, kTokens>, p, blocks, p.splits, p.depth * kWarpLanes,
                p.depth * Gemm::kWarpSharedBytes);
}

template <class Math, int kTokens>
cudaError_t multiply_tiled(const Problem& p, Launcher launch) {
  using Gemm = TiledGemm<Math, kTokens>;
  if (p.depth < 1 || p.depth > kMaxStages) return cudaErrorInvalidValue;
  const int64_t blocks = int64_t{ceil_div(p.x.m, kTokens)} * ceil_div(p.n, kTileRows);
  return launch(tiled_gemm<Math, kTokens>, p, blocks, p.splits, Gemm::kThreads, p.depth * sizeof(typename Gemm::Step));
}

template <class Source, class Math>
cudaError_t multiply_as(const Problem& p, Launcher launch) {
  if (p.tile_tokens == 8) return multiply_streaming<Source, Math, 8>(p, launch);
  if (p.tile_tokens == 16) return multiply_streaming<Source, Math, 16>(p, launch);
  if constexpr (Source::kBytes == Math::kBytes) {
    if (p.tile_tokens == 32) return multiply_tiled<Math, 32>(p, launch);
    if (p.tile_tokens == 64) return multiply_tiled<Math, 64>(p, launch);
    if (p.tile_tokens == 128) return multiply_tiled<Math, 128>(p, launch);
  }
  return cudaErrorInvalidValue;
}

template <class Source>
cudaError_t multiply_from(const Problem& p, Launcher launch) {
  if (p.x.is_quantized) return multiply_as<Fp8, Fp8>(p, launch);
  return p.x.scaling == kUnquantized ? multiply_as<Source, Source>(p, launch) : multiply_as<Source, Fp8>(p, launch);
}

cudaError_t multiply(const Problem& p, Launcher launch) {
  const cudaError_t error = p.x.dtype == kBfloat16 ? multiply_from<Bf16>(p, launch) : multiply_from<Fp16>(p, launch);
  if (error || p.splits == 1) return error;
  return launch(reduce_splits, p, int64_t{p.x.m} * ceil_div(p.n, kRunRows * kReduceThreads), 1, kReduceThreads, 0);
}

const char* text_of(cudaError_t error) { return error ? cudaGetErrorString(error) : nullptr; }

}  // namespace
}  // namespace mixedq

#define MIXEDQ_EXPORT extern "C" __attribute__((visibility("default")))

// 1 if the code that a driver would pick for this SM has every kernel that the SM can run. Asks no driver.
MIXEDQ_EXPORT int mixedq_cuda_runs_on(int sm) {
  using namespace mixedq;
  // Machine code runs on later SMs of its own major version, and is preferred to PTX.
  const int machine_code = newest_listed(kMachineCodeSms, sm / 10 * 10, sm);
  const int picked = machine_code ? machine_code : newest_listed(kPtxSms, 0, sm);
  return picked >= (sm >= Fp8::kFirstSm ? Fp8::kFirstSm : sm >= Bf16::kFirstSm ? Bf16::kFirstSm : Fp16::kFirstSm);
}

MIXEDQ_EXPORT const char* mixedq_cuda_quantize(const mixedq::Quantization* q, int device, cudaStream_t stream) {
  using namespace mixedq;
  return text_of(q->x.dtype == kBfloat16 ? quantize<Bf16>(*q, {device, stream}) : quantize<Fp16>(*q, {device, stream}));
}

MIXEDQ_EXPORT const char* mixedq_cuda_multiply(const mixedq::Problem* p, int device, cudaStream_t stream) {
  return mixedq::text_of(mixedq::multiply(*p, {device, stream}));
}
