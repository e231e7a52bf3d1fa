// Haswell, Zen 1 and later.
#include "isa_avx2.h"

#include "gemm.h"
#include "gemv.h"
#include "quantizer.h"

namespace mixedq {

Status multiply_avx2(const Runtime& runtime, const Weight& weight, const Problem& problem) {
  if (holds_integers(weight)) return multiply_integers(runtime, weight, problem);
  return multiply_floats<FloatDecoder>(runtime, weight, problem);
}

Status quantize_avx2(const Runtime& runtime, const Weight& weight, const Source& source) {
  return Quantizer(weight, source).run(runtime);
}

}  // namespace mixedq
