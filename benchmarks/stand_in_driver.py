"""A `libcuda.so.1` that runs nothing, so that Triton's real JIT and launcher work on CPU tensors with no card.

It stays loaded, and would hide a real driver, so it is for a process of its own. It needs a C compiler.
"""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.nvidia.driver import CudaDriver

from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.cuda.kernel import CudaKernel
from vllm_mixedq.kernels.triton.launch import devices, runner

STREAM = 0x5EED
# What `Tensor.get_device` says of a CPU tensor.
_DEVICE = -1
_DO_NOTHING = (
    *("cuCtxSetCurrent", "cuCtxGetDevice", "cuCtxGetLimit", "cuCtxSetLimit", "cuDeviceGet", "cuDriverGetVersion"),
    *("cuDevicePrimaryCtxRetain", "cuFuncSetAttribute", "cuFuncSetCacheConfig", "cuGetErrorString"),
    *("cuModuleLoadData", "cuModuleUnload", "mixedq_cuda_quantize", "mixedq_cuda_multiply"),
    *("mixedq_cuda_decode", "mixedq_cuda_sort"),
)
_SOURCE = """
#include <stdint.h>
#include <string.h>

/* Set these to watch the launches. */
void (*on_launch)(void* config, uint64_t function, void** parameters);
int shared_limit;

int cuLaunchKernelEx(void* config, uint64_t function, void** parameters, void** extra) {
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}
int cuCtxGetCurrent(uint64_t* context) { return *context = 1, 0; }
int cuModuleGetFunction(uint64_t* function) { static uint64_t count; return *function = ++count, 0; }
int cuPointerGetAttribute(uint64_t* result, int attribute, uint64_t pointer) { return *result = pointer, 0; }
/* Attribute 0 is the most threads of a block, and 97 its most shared memory. */
int cuFuncGetAttribute(int* result, int attribute) { return *result = attribute == 0 ? 1024 : 0, 0; }
int cuDeviceGetAttribute(int* result, int attribute) { return *result = attribute == 97 ? shared_limit : 1, 0; }
int mixedq_cuda_runs_on(int sm) { return 1; }

/* It refuses what the driver's manual rules out, and writes the address and then the sizes into the map. */
int cuTensorMapEncodeTiled(uint64_t* map, int type, uint32_t rank, uint64_t address, const uint64_t* shape,
                           const uint64_t* strides, const uint32_t* box) {
  if (rank != 2 || address % 16 || strides[0] % 16 || box[0] > 256 || box[1] > 256) return 1;
  const uint64_t fields[16] = {address, 0, type, shape[0], shape[1], strides[0], box[0], box[1]};
  memcpy(map, fields, sizeof fields);
  return 0;
}
"""


def install(folder: Path, sm: int) -> ctypes.CDLL:
    """Make the `triton` and `cuda` kernels launch on a card of this SM whose memory is the CPU's."""
    path = folder / "libcuda.so.1"
    source = _SOURCE + "".join(f"long {name}(void) {{ return 0; }}\n" for name in _DO_NOTHING)
    command = ["cc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", str(path)]
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(str(path))
    ctypes.c_int.in_dll(library, "shared_limit").value = devices.shared_memory_limit(sm)

    triton.knobs.nvidia.libcuda_path = str(folder)
    driver = CudaDriver()
    driver.get_current_device = lambda: _DEVICE
    driver.get_current_stream = lambda device: STREAM
    driver.get_device_capability = lambda device: divmod(sm, 10)
    triton.runtime.driver.set_active(driver)
    runner.is_interpreted = lambda device: False

    card = SimpleNamespace(major=sm // 10, minor=sm % 10, multi_processor_count=132)
    cuda = SimpleNamespace(get_device_properties=lambda device: card, current_device=lambda: 0)
    cuda.current_raw_stream = driver.get_current_stream
    ops.add_kernel("cuda", CudaKernel(library, cuda, "cpu"))
    return library
