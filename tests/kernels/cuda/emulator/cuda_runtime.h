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
inline void __syncthreads() { emulator::meet_block(); }
inline void __trap() { emulator::fail("a kernel trapped"); }

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __ldg(const T* source) {
  emulator::require_aligned(source, sizeof(T));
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

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  const auto call = [](void* function, void* argument) {
    reinterpret_cast<void (*)(Arguments)>(function)(*static_cast<Arguments*>(argument));
  };
  void* function = reinterpret_cast<void*>(kernel);
  const emulator::Launch launch = {function, arguments[0], call, grid, block, shared_bytes, stream};
  return emulator::run(launch) ? cudaSuccess : cudaErrorLaunchFailure;
}
