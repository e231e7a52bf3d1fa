"""Make this process believe that it has a GPU, with vLLM's CUDA platform and fake tensors.

Fake tensors hold no values, so what runs under this proves imports, arguments, shapes and dtypes, not results.
"""

import contextlib
import functools
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

_READS_OF_A_VALUE = ("__bool__", "__float__", "item")
_ASK_WHETHER_VALUES_ARE_WRONG = ("vllm_mixedq.numerics.checks", "vllm.model_executor.layers.quantization.modelopt")
_DRIVER_FUNCTIONS = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")


def environment_with_stub_driver(folder):
    """vLLM's compiled ops link against the driver, so they load only if something by its name is there."""
    source = "".join(f"int {name}(void) {{ return 3; }}\n" for name in _DRIVER_FUNCTIONS)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    settings = {"LD_LIBRARY_PATH": str(folder), "TORCHDYNAMO_DISABLE": "1", "VLLM_CACHE_ROOT": str(folder)}
    return os.environ | settings | {"MIXEDQ_HOST": "off", "VLLM_LOGGING_LEVEL": "ERROR"}


@functools.cache
def pretend(sm):
    """Call this before anything imports vLLM."""
    card = SimpleNamespace(name="pretend", major=sm // 10, minor=sm % 10, multi_processor_count=100)
    card.total_memory, card.L2_cache_size, card.is_integrated = 80 << 30, 1, False
    torch.cuda.get_device_capability = lambda *_: (card.major, card.minor)
    torch.cuda.get_device_properties = lambda *_: card
    for name in ("current_device", "_exchange_device", "_maybe_exchange_device"):
        # Dynamo tells them apart.
        setattr(torch.cuda, name, lambda *_: 0)
    torch.cuda.empty_cache = lambda: None

    import vllm.platforms

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    vllm.platforms._current_platform = None
    # vLLM keeps Triton with no driver only where it takes the card to be hidden for the moment.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        from vllm.triton_utils import HAS_TRITON
    assert HAS_TRITON
    from vllm.utils import torch_utils

    torch_utils._current_stream_tls.value = "the stream"
    _stand_in_for_jit_libraries(sm)
    _let_fake_tensors_pass_checks()


def _let_fake_tensors_pass_checks():
    class Generator(torch.Generator):
        def __new__(cls, device=None):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self._device = torch.device(device)

        device = property(lambda self: self._device)

    new_fake_tensor = FakeTensor.__new__

    def new(cls, *arguments, **keywords):
        # A fake parameter's type is `FakeTensor`, so making another of its type comes here.
        if len(arguments) == 1 and list(keywords) == ["requires_grad"] and isinstance(arguments[0], FakeTensor):
            return torch.nn.Parameter(*arguments, **keywords)
        return new_fake_tensor(cls, *arguments, **keywords)

    def set_data(self, tensor):
        other = tensor.detach()
        self.fake_device = other.fake_device
        torch._C._swap_tensor_impl(self, other)

    torch.Generator, FakeTensor.__new__ = Generator, new
    FakeTensor.data = property(torch.Tensor.detach, set_data)
    FakeTensor.__bool__ = lambda self: sys._getframe(1).f_globals["__name__"] not in _ASK_WHETHER_VALUES_ARE_WRONG
    FakeTensor.__float__ = lambda self: 0.0
    FakeTensor.item = lambda self: 0
    # vLLM's own shape function for this op takes fewer arguments than the op.
    import vllm._custom_ops  # noqa: F401

    torch.library.register_fake(
        "_moe_C::moe_wna16_marlin_gemm", lambda x, out, *_: torch.empty_like(out), allow_override=True
    )
    # vLLM's Transformers backend probes the output head with real values.
    from vllm.model_executor.models.transformers import causal

    causal.probe_output_head = lambda *_: None


def _stand_in_for_jit_libraries(sm):
    """DeepGEMM, FlashInfer and Humming need the driver, or compile code, before their ops have a shape."""
    import flashinfer.fused_moe
    import humming.device
    from flashinfer.quantization import fp4_quantization
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils import deep_gemm
    from vllm.utils import humming as vllm_humming

    sizes = dict.fromkeys(("max_smem_size", "default_smem_size", "l1_cache_size", "max_registers_per_sm"), 99 << 10)
    facts = SimpleNamespace(sm_version=sm, sm_major=sm // 10, sm_minor=sm % 10, sm_count=100, is_ppu=False, **sizes)
    vars(facts).update(name="pretend", memory_bandwidth_gbps=2000.0, l2_cache_size=40 << 20, l2_cache_size_mb=40.0)
    vars(facts).update(max_threads_per_block=1024, max_threads_per_sm=2048)
    facts.tensorcore_tops = dict.fromkeys(("float16", "bfloat16", "int8", "int4", "float8e4m3", "float4e2m1"), 300.0)
    humming.device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda index: facts)
    vllm_humming.humming_forward = lambda config, inputs, **_: inputs.new_empty(
        len(inputs), config.shape_n - config.pad_shape_n
    )
    vllm_humming.may_process_input = lambda config, inputs, outputs=None, **_: (
        inputs if outputs is None else outputs,
        None,
        None,
    )
    flashinfer.shuffle_matrix_a = flashinfer.shuffle_matrix_sf_a = lambda matrix, *_, **__: matrix.clone()
    flashinfer.fused_moe.cutlass_fused_moe = lambda *_, **__: None
    for what in ("weights", "scales"):
        setattr(flashinfer.fused_moe, f"interleave_moe_{what}_for_sm90_mixed_gemm", lambda tensor, *_: tensor.clone())

    def trtllm_moe(*_, hidden_states, output=None, **__):
        return torch.empty_like(hidden_states, dtype=torch.bfloat16) if output is None else output

    def trtllm_fp4_moe(*_, hidden_states, output=None, **__):
        whole = hidden_states.new_empty(len(hidden_states), 2 * hidden_states.shape[1], dtype=torch.bfloat16)
        return [whole if output is None else output]

    for name in ("block_scale", "block_scale_routed", "per_tensor_scale"):
        setattr(flashinfer.fused_moe, f"trtllm_fp8_{name}_moe", trtllm_moe)
    for name in ("block_scale", "block_scale_routed"):
        setattr(flashinfer.fused_moe, f"trtllm_fp4_{name}_moe", trtllm_fp4_moe)
    flashinfer.nvfp4_block_scale_interleave = lambda scales: scales.flatten().clone()
    fp4_quantization.block_scale_interleave = flashinfer.nvfp4_block_scale_interleave
    flashinfer.mxfp8_quantize = lambda x, **_: (
        torch.empty_like(x, dtype=torch.float8_e4m3fn),
        x.new_empty(x.numel() // 32, dtype=torch.uint8),
    )
    deep_gemm._apply_pdl = lambda *_, **__: None

    def transform_scales(sf, mn, **_):
        # Hopper's kernels read block scales as they are. Blackwell's want them packed, four to a word.
        return sf if sm == 90 else sf.new_empty(len(sf), mn, -(-sf.shape[-1] // 4), dtype=torch.int32)

    fp8_utils.transform_sf_into_required_layout = transform_scales


@contextlib.contextmanager
def fake_cuda_tensors(mode=None):
    # Outside a compiler, vLLM calls some kernels directly, and not through their ops.
    as_if_tracing = mock.patch.object(torch.compiler, "is_compiling", lambda: True)
    with mode or FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda:0"), torch.no_grad(), as_if_tracing:
        yield


@contextlib.contextmanager
def triton_launches():
    """Yield the names of the Triton kernels that are launched. Their arguments are checked, and nothing runs."""
    names = []

    def run(kernel, *arguments, grid, warmup, **keywords):
        kernel.signature.bind(*arguments, **{name: keywords[name] for name in keywords.keys() & kernel.arg_names})
        names.append(kernel.__name__)

    with mock.patch.object(JITFunction, "run", run):
        yield names


class _NoCopyToOrFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        tensors = [leaf for leaf in tree_leaves((arguments, result)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        assert not {"cpu", "cuda"} <= {tensor.device.type for tensor in tensors}, f"{op} waits for the device"
        return result


@contextlib.contextmanager
def eager_with_no_sync():
    """Run as a CUDA graph's capture does: outside the compiler, where reading a value on the host is an error."""
    with (
        mock.patch.object(torch.compiler, "is_compiling", lambda: False),
        mock.patch.multiple(FakeTensor, **{name: getattr(torch.Tensor, name) for name in _READS_OF_A_VALUE}),
        _NoCopyToOrFromTheHost(),
    ):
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
