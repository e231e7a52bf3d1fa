// Fetch what a stream will need: from memory into L2, which can wait for more lines at once than L1, and later on
// into L1. Addresses are integers, because they can be past the end of a tensor, where a pointer may not point.
#pragma once

#include "vectors.h"

namespace mixedq {
namespace {

constexpr int kCacheLineBytes = 64, kPageBytes = 4096, kFarBytes = 8192, kNearBytes = 1024;

MIXEDQ_INLINE void prefetch_lines(uintptr_t far, uintptr_t near) {
  __builtin_prefetch(reinterpret_cast<const void*>(far), 0, 2);
  __builtin_prefetch(reinterpret_cast<const void*>(near), 0, 3);
}

MIXEDQ_INLINE void prefetch(const uint8_t* address, int offset = 0) {
  const uintptr_t here = reinterpret_cast<uintptr_t>(address) + offset;
  prefetch_lines(here + kFarBytes, here + kNearBytes);
}

// A Xeon reads several pages at once faster than one after another; two are too few to gain. So there, each cache line
// of a unit fetches from a page of its own, and 64 units fetch those pages whole.
template <int kUnitBytes>
MIXEDQ_INLINE void prefetch_for_unit(const uint8_t* unit) {
  constexpr int kLines = kUnitBytes / kCacheLineBytes, kPageLines = kPageBytes / kCacheLineBytes;
  if (kVectorBytes == 64 && kLines > 2 && kIsIntel) {
    const uintptr_t here = reinterpret_cast<uintptr_t>(unit), units_left = kPageLines - here / kUnitBytes % kPageLines;
    const uintptr_t far = here + kFarBytes + units_left * (kUnitBytes - kCacheLineBytes);
    MIXEDQ_EACH(line, kLines) {
      prefetch_lines(far + line * kPageBytes, here + kNearBytes + line * kCacheLineBytes);
    }
  } else {
    MIXEDQ_EACH(line, kLines) {
      prefetch(unit, line * kCacheLineBytes);
    }
  }
}

}  // namespace
}  // namespace mixedq
