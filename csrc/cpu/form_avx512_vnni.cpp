// Cascade Lake, Zen 4 and later: integer dot products that add to their sum.
#define MIXEDQ_VNNI
#include "isa_avx512.h"

#include "gemm.h"

namespace mixedq {

Status multiply_avx512_vnni(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  if (holds_integers(weight)) return multiply_integers(runtime, weight, problem);
  return multiply_avx512(runtime, weight, problem);
}

}  // namespace mixedq
