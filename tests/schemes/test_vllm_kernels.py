"""What the resolver makes of the table of vLLM's kernels. `table_on_pretend_gpu.py` holds the table to vLLM."""

import pytest

from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.experts import UsualExperts
from vllm_mixedq.checkpoints.layers import usual_layer
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.targets import parse_target

DENSE, EXPERT = "model.layers.1.mlp.down_proj", "model.layers.1.mlp.experts.0.down_proj"
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("stored", "recipe", "target", "name", "expected"),
    [
        (NVFP4, None, "sm80", DENSE, ("nvfp4", "none", "marlin")),
        (NVFP4, None, "sm90", EXPERT, ("nvfp4", "none", "humming")),
        (NVFP4, {"input": "nvfp4"}, "sm90", DENSE, ("nvfp4", "fp8_token", "triton")),
        (None, "mxfp8", "sm89", DENSE, ("mxfp8", "none", "marlin")),
        (None, None, "sm89", DENSE, ("fp8_block", "fp8_g128", "marlin")),
        (None, {"input": "fp8_g128"}, "sm89", DENSE, ("fp8_block", "fp8_g128", "vllm")),
        (None, None, "sm90", DENSE, ("fp8_block", "fp8_g128", "deep_gemm")),
        (None, None, "sm100", DENSE, ("fp8_block_ue8m0", "fp8_g128", "deep_gemm")),
        (None, None, "sm100", EXPERT, ("fp8_block", "fp8_g128", "flashinfer")),
        (None, None, "sm120", EXPERT, ("fp8_block_ue8m0", "fp8_g128", "deep_gemm")),
        (None, "fp8_block", "sm120", DENSE, ("fp8_block", "fp8_g128", "cutlass")),
        (BLOCK_FP8, None, "sm120", DENSE, ("fp8_block", "fp8_g128", "cutlass")),
        (None, "int5_g128_zp", "sm86", EXPERT, ("int5_g128_zp", "none", "humming")),
    ],
)
def test_a_layers_weight_input_and_kernel(stored, recipe, target, name, expected):
    target, checkpoint = parse_target(target), Checkpoint(read_quantization({"quantization_config": stored}))
    resolver = Resolver(load_recipe(recipe), checkpoint, Machine(target, target, has_stock_kernels=True))
    shard = resolver.resolve(UsualExperts(checkpoint.tensors).layer_of(name) or usual_layer(name, ())).shards[0]
    assert (name_of(shard.weight), name_of(shard.input), shard.kernel) == expected
