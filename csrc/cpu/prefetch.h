// Fetch what a stream will need: from memory into L2, which can wait for more lines at once than L1, and later on
// into L1. Addresses are integers, because they can be past the end of a tensor, where a pointer may not point.
#pragma once

#include "vectors.h"

namespace mixedq {
namespace {

constexpr int kCacheLineBytes = 64, kPageBytes = 4096, kFarBytes = 8192, kNearBytes = 1024;

MIXEDQ_INLINE void prefetch_lines(uintptr_t far, uintptr_t near) {
  // AVX2 leaves L2 to the hardware: a Zen 3 reads a sixth more slowly with both.
  if (kVectorBytes != 32) __builtin_prefetch(reinterpret_cast<const void*>(far), 0, 2);
  __builtin_prefetch(reinterpret_cast<const void*>(near), 0, 3);
}

MIXEDQ_INLINE void prefetch(const uint8_t* address, int offset = 0) {
  const uintptr_t here = reinterpret_cast<uintptr_t>(address) + offset;
  prefetch_lines(here + kFarBytes, here + kNearBytes);
}

// One step's share of a unit's lines. A burst of them would fill the miss buffers and stall the loop.
template <int kBits>
MIXEDQ_INLINE void prefetch_for_step(const uint8_t* unit, int step) {
  const int line = ceil_div(step * kBits, 8);
  if (line == ceil_div((step + 1) * kBits, 8)) return;
  MIXEDQ_EACH(part, kLineBytes / kCacheLineBytes) {
    prefetch(unit, line * kLineBytes + part * kCacheLineBytes);
  }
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

// A segment is decoded faster than memory can supply it. So the lines of the next one that the near prefetch did not
// reach are fetched bit by bit, while this one is multiplied.
class Backlog {
 public:
  Backlog() = default;
  Backlog(const uint8_t* codes, int64_t bytes)
      : next_(reinterpret_cast<uintptr_t>(codes) + kNearBytes), end_(reinterpret_cast<uintptr_t>(codes) + bytes) {}

  MIXEDQ_INLINE void fetch_some() {
    if (next_ >= end_) return;
    MIXEDQ_EACH(line, kNearBytes / kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + line * kCacheLineBytes), 0, 3);
    }
    next_ += kNearBytes;
  }

 private:
  uintptr_t next_, end_;
};

}  // namespace
}  // namespace mixedq
