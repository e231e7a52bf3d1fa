// Stands in for CUDA's own header: the few types, built-ins and runtime calls that csrc/cuda uses.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "machine.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

// Their alignment is the GPU's, which the sanitizer build enforces.
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

using emulator::blockDim;
using emulator::blockIdx;
using emulator::dim3;
using emulator::threadIdx;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline int __ffs(uint32_t word) { return __builtin_ffs(word); }
inline void __syncwarp() { emulator::shuffle(0xFFFFFFFFu, 0, 0); }
inline uint32_t __ballot_sync(uint32_t mask, bool vote) { return emulator::ballot(mask, vote); }
inline int atomicAdd(int* target, int amount) { return (*target += amount) - amount; }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t{high} << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::meet_block(); }
inline void __trap() { emulator::fail("a kernel trapped"); }

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __ldg(const T* source) {
  emulator::require_readable(source, sizeof(T), emulator::kAnyTime);
  return *source;
}

template <class T>
T __ldca(const T* source) {
  emulator::require_readable(source, sizeof(T), emulator::kInOrder);
  return *source;
}

template <class T>
T __shfl_sync(uint32_t mask, T value, int lane) {
  static_assert(sizeof(T) == sizeof(uint32_t));
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits = emulator::shuffle(mask, bits, lane);
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? emulator::failure() : "invalid argument";
}

inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidValue; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::shared_limit();
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<void*>(kernel), bytes) ? cudaSuccess : cudaErrorInvalidValue;
}

enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization = 1 };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct { int programmaticStreamSerializationAllowed; } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments), Arguments& arguments) {
  const auto call = [](void* function, void* argument) {
    reinterpret_cast<void (*)(Arguments)>(function)(*static_cast<Arguments*>(argument));
  };
  const bool is_early = config->numAttrs && config->attrs->val.programmaticStreamSerializationAllowed;
  const emulator::Launch launch = {reinterpret_cast<void*>(kernel), &arguments, call, config->gridDim,
                                   config->blockDim, config->dynamicSmemBytes, config->stream, is_early};
  return emulator::run(launch) ? cudaSuccess : cudaErrorLaunchFailure;
}
