// The library's C interface. vllm_mixedq/kernels/cpu.py mirrors these types.
#pragma once

#include <cstdint>

namespace mixedq {

enum Dtype : int64_t { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2 };

// A weight is stored as panels of 32 rows. Within a panel, 64 consecutive bytes hold two columns,
// as [row][column], so a kernel reads one sequential stream and its vector lanes are output features.
constexpr int64_t kPanelRows = 32;
constexpr int64_t kPairBytes = 2 * kPanelRows;

// out[m, n] = bias[n] + sum over k of x[m, k] * e4m3(codes[n, k]) * scales[n / block_rows, k / block_cols]
struct Problem {
  const void* x;  // [m, k], with rows x_stride elements apart
  const uint8_t* codes;
  const void* scales;  // float32, or ue8m0 bytes
  const void* bias;    // [n] in out_dtype, or null
  void* out;           // [m, n]
  int64_t m, n, k, x_stride;
  int64_t block_rows, block_cols;
  Dtype x_dtype, out_dtype;
  int64_t scales_are_ue8m0;
};

// torch_parallel_for, from torch's stable C ABI. The caller passes its address, so that this
// library builds with no torch installed and loads under any release.
using Task = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Task task, void* context);

enum Status : int32_t { kOk = 0, kOutOfMemory = 1, kPoolFailed = 2, kFormUnavailable = 3 };

// One for each instruction set, each in a file compiled with that set's flags.
Status multiply_portable(const Problem& problem, ParallelFor parallel_for);
Status multiply_avx2(const Problem& problem, ParallelFor parallel_for);
Status multiply_avx512(const Problem& problem, ParallelFor parallel_for);
Status multiply_avx512_bf16(const Problem& problem, ParallelFor parallel_for);

}  // namespace mixedq
