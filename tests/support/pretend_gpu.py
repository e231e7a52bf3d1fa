"""Make this process believe that it has a GPU, with vLLM's CUDA platform and fake tensors.

Fake tensors hold no values, so what runs under this proves imports, arguments, shapes and dtypes, not results.
"""

import contextlib
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_DRIVER_FUNCTIONS = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")


def environment_with_stub_driver(folder):
    """vLLM's compiled ops link against the driver, so they load only if something by its name is there."""
    source = "".join(f"int {name}(void) {{ return 3; }}\n" for name in _DRIVER_FUNCTIONS)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    settings = {"LD_LIBRARY_PATH": str(folder), "TORCHDYNAMO_DISABLE": "1", "VLLM_CACHE_ROOT": str(folder)}
    return os.environ | settings | {"MIXEDQ_HOST": "off", "VLLM_LOGGING_LEVEL": "ERROR"}


def pretend(sm):
    """Call this before anything imports vLLM."""
    card = SimpleNamespace(name="pretend", major=sm // 10, minor=sm % 10, multi_processor_count=100)
    card.total_memory, card.L2_cache_size = 80 << 30, 1
    torch.cuda.get_device_capability = lambda *_: (card.major, card.minor)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.current_device = torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda *_: 0
    torch.cuda.empty_cache = lambda: None

    import vllm.platforms

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    vllm.platforms._current_platform = None
    _stand_in_for_jit_libraries(sm)
    _let_fake_tensors_pass_checks()


def _let_fake_tensors_pass_checks():
    class Generator(torch.Generator):
        device = torch.device("cuda", 0)

        def __new__(cls, device=None):
            return super().__new__(cls)

        def __init__(self, device=None):
            pass

    torch.Generator = Generator
    FakeTensor.__bool__ = lambda self: True
    FakeTensor.__float__ = lambda self: 0.0
    # vLLM's Transformers backend probes the output head with real values.
    from vllm.model_executor.models.transformers import causal

    causal.probe_output_head = lambda *_: None


def _stand_in_for_jit_libraries(sm):
    """DeepGEMM, FlashInfer and Humming need the driver, or compile code, before their ops have a shape."""
    import flashinfer
    import humming.device
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import deep_gemm
    from vllm.utils import humming as vllm_humming

    sizes = dict.fromkeys(("max_smem_size", "default_smem_size", "l1_cache_size", "max_registers_per_sm"), 99 << 10)
    facts = SimpleNamespace(sm_version=sm, sm_major=sm // 10, sm_minor=sm % 10, sm_count=100, is_ppu=False, **sizes)
    humming.device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda index: facts)
    vllm_humming.humming_forward = lambda config, inputs, **_: inputs.new_empty(
        len(inputs), config.shape_n - config.pad_shape_n
    )
    flashinfer.shuffle_matrix_a = flashinfer.shuffle_matrix_sf_a = lambda matrix, *_, **__: matrix.clone()
    deep_gemm._apply_pdl = lambda *_, **__: None

    def transform_scales(sf, mn, **_):
        # Hopper's kernels read block scales as they are. Blackwell's want them packed, four to a word.
        return sf if sm == 90 else sf.new_empty(1, mn, -(-sf.shape[-1] // 4), dtype=torch.int32)

    fp8_utils.transform_sf_into_required_layout = transform_scales


@contextlib.contextmanager
def fake_cuda_tensors(mode=None):
    # Outside a compiler, vLLM calls some kernels directly, and not through their ops.
    as_if_tracing = mock.patch.object(torch.compiler, "is_compiling", lambda: True)
    with mode or FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda:0"), torch.no_grad(), as_if_tracing:
        yield


class CudaOpsOnTheCpu(TorchDispatchMode):
    """Answers CUDA-only ops with zeros of the right shape, so that the code around them runs on real tensors."""

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace in ("aten", "prim", "mixedq"):
            return op(*arguments, **keywords or {})
        arguments, keywords = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (arguments, keywords or {}))
        return tree_map_only(torch.Tensor, lambda out: torch.zeros_like(out, device="cpu"), op(*arguments, **keywords))


class OpRecorder(TorchDispatchMode):
    """Collects the names of the custom ops that run."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace not in ("aten", "prim"):
            self.ops.append(op.name())
        return op(*arguments, **keywords or {})
