// All the inline PTX. The tests replace this one file to run the kernels on a CPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace mixedq {

#ifdef __CUDA_ARCH__
constexpr int kSm = __CUDA_ARCH__ / 10;
#else
constexpr int kSm = 0;
#endif

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<uint8_t*>(dynamic_shared);
}

// For bytes that are read once, and so should not push the input out of L1.
__device__ __forceinline__ uint4 load_once(const uint8_t* source) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// Writes zeros, and reads nothing, unless `is_inside`. SM80 and later.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* source, bool is_inside) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  const uint32_t target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  const int size = is_inside ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(target), "l"(source), "r"(size) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :
                 : "r"(target), "l"(source), "r"(size), "n"(kBytes)
                 : "memory");
  }
}

// Does nothing unless `is_wanted`. An `if` around `copy_async` would become a branch.
template <int kBytes>
__device__ __forceinline__ void copy_async_if(void* shared, const void* source, bool is_wanted) {
  static_assert(kBytes == 4 || kBytes == 8);
  const uint32_t target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %3; }"
               :
               : "r"(target), "l"(source), "r"(int(is_wanted)), "n"(kBytes)
               : "memory");
}

// Hides how a value came about. The compiler would otherwise work it out again at each step, to save its register.
template <class T>
__device__ __forceinline__ T kept(T value) {
  if constexpr (sizeof(T) == 8) {
    asm("" : "+l"(value));
  } else {
    asm("" : "+r"(value));
  }
  return value;
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Returns once at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// In a programmatic dependent launch, returns once the previous kernel has ended. Otherwise it does nothing.
__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (kSm >= 90) asm volatile("griddepcontrol.wait;" : : : "memory");
}

__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (kSm >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

#define MIXEDQ_MMA(shape_and_types)                                                                          \
  asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "         \
               "{%0, %1, %2, %3};"                                                                           \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__device__ __forceinline__ void mma_e4m3(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  MIXEDQ_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
}

__device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  MIXEDQ_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}

__device__ __forceinline__ void mma_fp16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  MIXEDQ_MMA("m16n8k16.row.col.f32.f16.f16.f32");
}

#undef MIXEDQ_MMA

// The only 16-bit shape that SM75 has.
__device__ __forceinline__ void mma_fp16_k8(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a0), "r"(a1), "r"(b));
}

// Bytes 0 and 1 of `word`, or 2 and 3, each sign-extended to 16 bits.
template <int kPair>
__device__ __forceinline__ uint32_t sign_extend_pair(uint32_t word) {
  static_assert(kPair == 0 || kPair == 1);
  // Each digit picks a byte; adding 8 picks that byte's sign instead.
  constexpr uint32_t kPicks = kPair == 0 ? 0x9180 : 0xB3A2;
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kPicks));
  return pair;
}

// Keeps subnormals. SM80 has no bf16 `mul`, so this adds minus zero.
__device__ __forceinline__ uint32_t multiply_bf16_pairs(uint32_t left, uint32_t right) {
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0x80008000u));
  return product;
}

__device__ __forceinline__ uint32_t add_bf16_pairs(uint32_t left, uint32_t right) {
  uint32_t sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(left), "r"(0x3F803F80u), "r"(right));
  return sum;
}

__device__ __forceinline__ uint32_t multiply_fp16_pairs(uint32_t left, uint32_t right) {
  uint32_t product;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
  return product;
}

__device__ __forceinline__ uint32_t add_fp16_pairs(uint32_t left, uint32_t right) {
  uint32_t sum;
  asm("add.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(left), "r"(right));
  return sum;
}

// `word & mask | other`, or the same of `~word`. Written that way with two constants, it would take two instructions.
template <bool kInverts = false>
__device__ __forceinline__ uint32_t and_or(uint32_t word, uint32_t mask, uint32_t other) {
  constexpr int kTruthTable = ((kInverts ? 0x0F : 0xF0) & 0xCC) | 0xAA;
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(word), "r"(mask), "r"(other), "n"(kTruthTable));
  return result;
}

__device__ __forceinline__ float fp16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ uint16_t float_to_fp16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ uint16_t float_to_bf16(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Exact. The low byte becomes the low half. SM89 and later.
__device__ __forceinline__ uint32_t e4m3_to_fp16_pair(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// Rounds to nearest even and clamps to +-448. `first` becomes the low byte. SM89 and later.
__device__ __forceinline__ uint16_t floats_to_e4m3(float first, float second) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
  return codes;
}

}  // namespace mixedq
