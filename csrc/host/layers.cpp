// The layers' entry points, and their portable form.
#include "../cpu/isa_portable.h"
#include "layers.h"

#ifdef __x86_64__
#define MIXEDQ_IN_FORM(name) (runtime->form >= kAvx2 ? name##_avx2 : name)
#else
#define MIXEDQ_IN_FORM(name) name
#endif

namespace mixedq {

MIXEDQ_EXPORT Status mixedq_normalize(const Runtime* runtime, const Norm* norm) {
  return MIXEDQ_IN_FORM(normalize)(*runtime, *norm);
}

MIXEDQ_EXPORT Status mixedq_rotate(const Runtime* runtime, const Rotation* rotation) {
  return MIXEDQ_IN_FORM(rotate)(*runtime, *rotation);
}

MIXEDQ_EXPORT Status mixedq_gate(const Runtime* runtime, const Gating* gating) {
  return MIXEDQ_IN_FORM(gate)(*runtime, *gating);
}

MIXEDQ_EXPORT Status mixedq_decode(const Runtime* runtime, const Decoding* step) {
  return MIXEDQ_IN_FORM(decode)(*runtime, *step);
}

}  // namespace mixedq
