// A GPU that runs one block at a time on one host thread, with a fibre for each of the block's threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct dim3 {
  uint32_t x, y, z;
  dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim;

struct Launch {
  void* kernel;
  void* argument;
  void (*call)(void* kernel, void* argument);
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
  bool is_early;
};

// When a load may happen: one through the read-only cache may be moved to any time.
enum Order { kInOrder, kAnyTime };

// False if the launch failed; `failure` then says why.
bool run(const Launch& launch);
const char* failure();
int shared_limit();
bool allow_shared(void* kernel, int bytes);

// The rest are called by a kernel's threads.
void fail(const char* reason);
void require_aligned(const void* address, size_t bytes);
void require_readable(const void* address, size_t bytes, Order order);
void wait_for_previous_kernel();
uint8_t* shared_memory();
void meet_block();
uint32_t shuffle(uint32_t mask, uint32_t value, int lane);
uint32_t ballot(uint32_t mask, bool vote);

// `a` and `b` are the lane's values in register order. `per_register` of them share a register.
void mma(float* sums, const float* a, const float* b, int depth, int per_register);

void start_copy(void* shared, const void* bytes, int size);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace emulator
