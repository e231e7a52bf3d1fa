// The library's entry points. This file has no instruction-set flags, so it runs anywhere.
#include "problem.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace mixedq {
namespace {

// Each form needs all that the one before it does.
enum Form : int32_t { kPortable = 0, kAvx2 = 1, kAvx512 = 2, kAvx512Bf16 = 3 };

Form detect_best_form() {
#ifdef __x86_64__
  // These builtins also check that the operating system saves the wider registers.
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl")) {
    return kAvx2;
  }
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") ? kAvx512Bf16 : kAvx512;
#else
  return kPortable;
#endif
}

}  // namespace

#define MIXEDQ_EXPORT extern "C" __attribute__((visibility("default")))

MIXEDQ_EXPORT int32_t mixedq_best_form() {
  static const Form best = detect_best_form();
  return best;
}

MIXEDQ_EXPORT int32_t mixedq_multiply(const Problem* problem, int32_t form, ParallelFor parallel_for) {
  if (form > mixedq_best_form()) return kFormUnavailable;
#ifdef __x86_64__
  if (form == kAvx512Bf16) return multiply_avx512_bf16(*problem, parallel_for);
  if (form == kAvx512) return multiply_avx512(*problem, parallel_for);
  if (form == kAvx2) return multiply_avx2(*problem, parallel_for);
#endif
  return multiply_portable(*problem, parallel_for);
}

}  // namespace mixedq
