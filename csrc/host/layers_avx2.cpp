// The layers, compiled for AVX2.
#include "../cpu/isa_avx2.h"
#include "layers.h"

namespace mixedq {

Status normalize_avx2(const Runtime& runtime, const Norm& norm) { return normalize(runtime, norm); }
Status rotate_avx2(const Runtime& runtime, const Rotation& rotation) { return rotate(runtime, rotation); }
Status gate_avx2(const Runtime& runtime, const Gating& gating) { return gate(runtime, gating); }
Status decode_avx2(const Runtime& runtime, const Decoding& step) { return decode(runtime, step); }

}  // namespace mixedq
