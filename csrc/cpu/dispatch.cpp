// The entry points that choose a form. This file has no instruction-set flags, so it runs anywhere.
#include "problem.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace mixedq {
namespace {

Form detect_best_form() {
#ifdef __x86_64__
  // These builtins also check that the operating system saves the wider registers.
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kPortable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl")) {
    return __builtin_cpu_is("amd") ? kAvx2Zen : kAvx2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return kAvx512;
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") ? kAvx512Bf16 : kAvx512Vnni;
#else
  return kPortable;
#endif
}

bool detect_intel() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

#ifdef __x86_64__
Multiply* const kMultiply[] = {multiply_portable, multiply_avx2,        multiply_avx2_zen,
                               multiply_avx512,   multiply_avx512_vnni, multiply_avx512_bf16};
Quantize* const kQuantize[] = {quantize_portable, quantize_avx2, quantize_avx2, quantize_avx512};
#else
Multiply* const kMultiply[] = {multiply_portable};
Quantize* const kQuantize[] = {quantize_portable};
#endif

}  // namespace

const bool kIsIntel = detect_intel();

MIXEDQ_EXPORT int32_t mixedq_best_form() {
  static const Form best = detect_best_form();
  return best;
}

MIXEDQ_EXPORT Status mixedq_multiply(const Runtime* runtime, const Weight* weight, const Problem* problem) {
  if (runtime->form < 0 || runtime->form > mixedq_best_form()) return kFormUnavailable;
  return kMultiply[runtime->form](*runtime, *weight, *problem);
}

MIXEDQ_EXPORT Status mixedq_quantize(const Runtime* runtime, const Weight* weight, const Source* source) {
  if (runtime->form < 0 || runtime->form > mixedq_best_form()) return kFormUnavailable;
  return kQuantize[smaller(runtime->form, kAvx512)](*runtime, *weight, *source);
}

}  // namespace mixedq
