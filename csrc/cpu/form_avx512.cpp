// Skylake-SP and later.
#include "isa_avx512.h"

#include "gemm.h"

namespace mixedq {

Status multiply_avx512(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  if (holds_integers(weight)) return multiply_integers(runtime, weight, problem);
  return multiply_floats<FloatDecoder>(runtime, weight, problem);
}

}  // namespace mixedq
