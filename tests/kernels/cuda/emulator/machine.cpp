// Of the schedules that CUDA allows, this picks ones that turn a race into a wrong answer:
//  - a warp runs until it meets a barrier, before the next one starts; odd blocks start from their last warp;
//  - an asynchronous copy spoils its target at once, and lands only when its own thread waits for it;
//  - shared memory starts out spoiled, in a heap allocation of exactly the size asked for;
//  - in an early launch, a thread fails if it reads the previous kernel's results before it has waited for them.
#include "machine.h"

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "fragments.h"

namespace emulator {

dim3 threadIdx, blockIdx, blockDim;

namespace {

constexpr int kLanes = 32, kMaxThreads = 1024, kMaxGridRows = 65535, kStackBytes = 128 * 1024;
constexpr int kPlainSharedBytes = 48 * 1024;
// NaN as an e4m3, a 16-bit or a 32-bit float.
constexpr uint8_t kSpoiled = 0xFF;

enum State { kReady, kAtShuffle, kAtMma, kAtBarrier, kDone };

struct Copy {
  void* target;
  int size, group;
  uint8_t bytes[16];
};

using Context = void* [5];

struct Fibre {
  Context context;
  void* stack = nullptr;
  State state;
  int committed_groups, exchanges;
  bool has_waited;
  std::vector<Copy> copies;
};

// A lane may start the next exchange while others still read this one, so there are two, used in turn.
struct Exchange {
  uint32_t words[kLanes];
  float a[16][32], b[8][32];
};

Fibre fibres[kMaxThreads];
Exchange exchanges[2];
Context scheduler;
Launch current;
uint8_t* shared;
const char* reason_of_failure;
std::map<void*, size_t> allowed_shared;
int device_shared_limit;
int launch_count;
// If not zero, only so many blocks at the end of a grid run. It puts very large problems within reach.
uint32_t last_blocks_only;
// The bytes that a test says the previous kernel writes.
uintptr_t unfinished_start, unfinished_end;

// swapcontext would make a system call on every switch.
[[gnu::noinline, gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::noipa]] void switch_context(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

Fibre& self() { return fibres[threadIdx.x]; }

void pause(State state) {
  self().state = state;
  switch_context(self().context, scheduler);
}

void fibre_main() {
  for (;;) {
    current.call(current.kernel, current.argument);
    pause(kDone);
  }
}

[[gnu::noinline, gnu::noipa]] void start(Fibre& fibre) {
  static uint8_t* const stacks = static_cast<uint8_t*>(std::malloc(size_t{kMaxThreads} * kStackBytes));
  static ucontext_t context;
  getcontext(&context);
  fibre.stack = context.uc_stack.ss_sp = stacks + (&fibre - fibres) * kStackBytes;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fibre_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

// Runs a warp until it reaches a barrier or ends.
void run_warp(int warp) {
  for (bool is_moving = true; is_moving && !reason_of_failure;) {
    int counts[kDone + 1] = {};
    for (int lane = 0; lane < kLanes && !reason_of_failure; ++lane) {
      threadIdx.x = warp * kLanes + lane;
      if (self().state != kDone) self().stack ? switch_context(scheduler, self().context) : start(self());
      ++counts[self().state];
    }
    is_moving = counts[kAtShuffle] || counts[kAtMma];
    if (is_moving && counts[kAtShuffle] != kLanes && counts[kAtMma] != kLanes && !reason_of_failure) {
      reason_of_failure = "only part of a warp reached a shuffle or an mma";
    }
  }
}

void run_block() {
  const int threads = blockDim.x, warps = threads / kLanes;
  std::memset(shared, kSpoiled, current.shared_bytes);
  for (int i = 0; i < threads; ++i) {
    fibres[i].state = kReady;
    fibres[i].committed_groups = fibres[i].exchanges = 0;
    fibres[i].has_waited = false;
    fibres[i].copies.clear();
  }
  for (int done = 0; done < threads && !reason_of_failure;) {
    for (int i = 0; i < warps; ++i) run_warp((blockIdx.x + blockIdx.y) % 2 ? warps - 1 - i : i);
    done = 0;
    for (int i = 0; i < threads; ++i) done += fibres[i].state == kDone;
    if (done && done < threads && !reason_of_failure) reason_of_failure = "only part of a block reached a barrier";
  }
}

const char* why_not_launch(const Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  if (!grid.x || !grid.y || grid.y > kMaxGridRows || grid.z != 1) return "the grid is invalid";
  if (!block.x || block.x > kMaxThreads || block.x % kLanes || block.y * block.z != 1) return "the block is invalid";
  const bool fits = launch.shared_bytes <= kPlainSharedBytes || launch.shared_bytes <= allowed_shared[launch.kernel];
  return fits ? nullptr : "too much shared memory";
}

}  // namespace

bool run(const Launch& launch) {
  if ((reason_of_failure = why_not_launch(launch))) return false;
  current = launch;
  ++launch_count;
  blockDim = launch.block;
  shared = static_cast<uint8_t*>(std::malloc(launch.shared_bytes));
  for (uint64_t block = 0; block < uint64_t{launch.grid.x} * launch.grid.y && !reason_of_failure; ++block) {
    blockIdx = dim3(block % launch.grid.x, block / launch.grid.x, 0);
    if (!last_blocks_only || launch.grid.x - blockIdx.x <= last_blocks_only) run_block();
  }
  std::free(shared);
  if (!reason_of_failure) return true;
  for (Fibre& fibre : fibres) fibre.stack = nullptr;
  return false;
}

const char* failure() { return reason_of_failure; }
int shared_limit() { return device_shared_limit; }
uint8_t* shared_memory() { return shared; }
void meet_block() { pause(kAtBarrier); }

bool allow_shared(void* kernel, int bytes) {
  allowed_shared[kernel] = bytes;
  return bytes <= device_shared_limit;
}

void fail(const char* reason) {
  reason_of_failure = reason;
  pause(kDone);
}

void require_aligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("misaligned address");
}

uint32_t shuffle(uint32_t mask, uint32_t value, int lane) {
  if (mask != 0xFFFFFFFFu || lane < 0 || lane >= kLanes) fail("a shuffle must be over the whole warp");
  Exchange& exchange = exchanges[self().exchanges++ % 2];
  exchange.words[threadIdx.x % kLanes] = value;
  pause(kAtShuffle);
  return exchange.words[lane];
}

uint32_t ballot(uint32_t mask, bool vote) {
  const Exchange& exchange = exchanges[self().exchanges % 2];
  shuffle(mask, vote, 0);
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= exchange.words[lane] << lane;
  return votes;
}

void wait_for_previous_kernel() { self().has_waited = true; }

void require_readable(const void* address, size_t bytes, Order order) {
  require_aligned(address, bytes);
  const uintptr_t at = reinterpret_cast<uintptr_t>(address);
  if (current.is_early && unfinished_start <= at && at < unfinished_end && (order == kAnyTime || !self().has_waited)) {
    fail("a load may come before the previous kernel has ended");
  }
}

void mma(float* sums, const float* a, const float* b, int depth, int per_register) {
  const int lane = threadIdx.x % kLanes;
  Exchange& exchange = exchanges[self().exchanges++ % 2];
  for (int i = 0; i < 16 * depth / kLanes; ++i) {
    const Place place = place_in_a(lane, i, per_register);
    exchange.a[place.line][place.col] = a[i];
  }
  for (int i = 0; i < 8 * depth / kLanes; ++i) {
    const Place place = place_in_b(lane, i, per_register);
    exchange.b[place.line][place.col] = b[i];
  }
  pause(kAtMma);
  for (int i = 0; i < 4; ++i) {
    const Place place = place_in_sums(lane, i);
    float sum = 0.0f;
    for (int k = 0; k < depth; ++k) sum += exchange.a[place.line][k] * exchange.b[place.col][k];
    sums[i] += sum;
  }
}

void start_copy(void* target, const void* bytes, int size) {
  const uint8_t* first = static_cast<uint8_t*>(target);
  if (first < shared || first + size > shared + current.shared_bytes) fail("a copy leaves shared memory");
  Copy copy = {target, size, self().committed_groups, {}};
  std::memcpy(copy.bytes, bytes, size);
  std::memset(target, kSpoiled, size);
  self().copies.push_back(copy);
}

void commit_copies() { ++self().committed_groups; }

void wait_for_copies(int pending_groups) {
  std::vector<Copy>& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < self().committed_groups - pending_groups; ++copy) {
    std::memcpy(copy->target, copy->bytes, copy->size);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" {

void emulator_set_shared_limit(int bytes) { emulator::device_shared_limit = bytes; }
void emulator_run_last_blocks_only(int count) { emulator::last_blocks_only = count; }
int emulator_launch_count() { return emulator::launch_count; }
int emulator_last_was_early() { return emulator::current.is_early; }
int emulator_last_threads() { return emulator::current.block.x; }
int emulator_last_shared_bytes() { return emulator::current.shared_bytes; }
int emulator_last_stream() { return reinterpret_cast<uintptr_t>(emulator::current.stream); }

void emulator_mark_unfinished(const void* start, size_t bytes) {
  emulator::unfinished_start = reinterpret_cast<uintptr_t>(start);
  emulator::unfinished_end = emulator::unfinished_start + bytes;
}

}
#pragma GCC visibility pop
