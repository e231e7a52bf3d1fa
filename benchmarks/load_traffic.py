"""Count the bytes that loading copies to one rank's GPU, and how often the host waits for it. No GPU is needed.

The engine's own loaders run with the meta device in the GPU's place. A rank's share is its fraction of a layer's values
times the bytes that the layer takes in the checkpoint.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import print_row, save
from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.engine.loading.geometry import Geometry, share
from vllm_mixedq.engine.loading.linear import LayerLoader, LoadDevices
from vllm_mixedq.engine.loading.moe import ExpertLoader
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.targets import gpu

GPU = torch.device("meta")
FP8_BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8_block": FP8_BLOCK,
    "gptq": GPTQ,
    "gptq act-order": GPTQ | {"desc_act": True},
    "awq": GPTQ | {"quant_method": "awq"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
CLIP = {"rounding": "clip"}
# What is stored, and the recipe.
CASES: list[tuple[str, dict[str, str]]] = [
    *((stored, {}) for stored in FORMATS if stored != "bf16"),
    *(("bf16", {"weight": weight}) for weight in ("fp8_block", "fp8_channel", "fp8_tensor", "int4_g128", "nvfp4")),
    *(("bf16", {"weight": weight} | CLIP) for weight in ("int4_g128", "nvfp4", "int8_channel")),
    *(("fp8_block", {"weight": weight}) for weight in ("none", "int4_g128", "fp8_channel", "nvfp4")),
    ("gptq", {"weight": "nvfp4"}),
]


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default) and tensors[0].is_meta:
            self.waits += 1
            return func is torch.ops.aten.equal.default  # no check fails, and shards agree
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(result)):
            self.bytes += sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
        return result


class Measured(NamedTuple):
    over_share: float
    waits: int


def tensors_of(stored: str, rows: int, cols: int) -> dict[str, Tensor]:
    if stored == "bf16":
        return {"weight": torch.ones(rows, cols, dtype=torch.bfloat16)}
    if stored == "fp8_block":
        codes = torch.zeros(rows, cols, dtype=torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": torch.ones(rows // 128, cols // 128)}
    if stored == "nvfp4":
        scales = torch.zeros(rows, cols // 16, dtype=torch.float8_e4m3fn)
        singles = {"weight_scale_2": torch.ones(()), "input_scale": torch.ones(())}
        return {"weight": torch.zeros(rows, cols // 2, dtype=torch.uint8), "weight_scale": scales} | singles
    tensors = {"scales": torch.ones(cols // 128, rows, dtype=torch.float16)}
    if stored == "awq":
        tensors["qzeros"] = torch.zeros(cols // 128, rows // 8, dtype=torch.int32)
    if stored == "gptq act-order":
        tensors["g_idx"] = (torch.randperm(cols, generator=torch.Generator().manual_seed(0)) // 128).int()
    shape = (cols, rows // 8) if stored == "awq" else (cols // 8, rows)
    return tensors | {"qweight": torch.zeros(shape, dtype=torch.int32)}


def measure(stored: str, recipe: dict[str, str], hidden: int, inner: int, experts: int, ranks: int) -> Measured:
    """Load the second rank's part of an MLP, or of `experts` of them. Both its ends may cut a block."""
    checkpoint = Checkpoint(read_quantization({"quantization_config": FORMATS[stored]}))
    machine = Machine(gpu(90), gpu(90))
    resolver = Resolver(load_recipe(recipe or None), checkpoint, machine)
    part, whole = share("the MLP", inner, min(1, ranks - 1), ranks), share("the MLP", hidden, 0, 1)
    layers = {
        ("gate_proj", "up_proj"): Geometry(("w1", "w3"), (part, part), whole),
        ("down_proj",): Geometry(("w2",), (whole,), part),
    }
    traffic, on_disk = Traffic(), 0
    for leaves, geometry in layers.items():
        rows, cols = geometry.rows[0], geometry.cols
        shards = tuple(
            Shard((f"mlp.{number}.{leaf}",), rows.total, len(rows), expert=number if experts else None)
            for number in range(experts or 1)
            for leaf in leaves
        )
        plan = resolver.resolve(Layer("mlp", shards, ("mlp",), cols=cols.total, local_cols=len(cols)))
        tensors = tensors_of(stored, rows.total, cols.total)
        on_disk += len(shards) * sum(tensor.nbytes for tensor in tensors.values())
        sent = [(leaf, tensor, shard_id) for shard_id in geometry.shard_ids for leaf, tensor in tensors.items()]
        with traffic:
            if experts:
                stack = ExpertLoader(
                    plan, geometry, range(experts), torch.bfloat16, machine.target, LoadDevices(GPU, GPU)
                )
                for number in range(experts):
                    for leaf, tensor, shard_id in sent:
                        stack.receive(number, leaf, tensor, shard_id)
                assert stack.stacks
            else:
                loader = LayerLoader(plan, geometry, torch.bfloat16, LoadDevices(GPU, GPU))
                for leaf, tensor, shard_id in sent:
                    loader.receive(leaf, tensor, shard_id)
                loader.finish()
    return Measured(traffic.bytes * ranks / on_disk, traffic.waits)


def rows_of(hidden: int, inner: int, expert_inner: int, experts: int) -> Iterator[dict[str, Any]]:
    for stored, recipe in CASES:
        for layer, width, count in (("dense", inner, 0), ("experts", expert_inner, experts)):
            found = {ranks: measure(stored, recipe, hidden, width, count, ranks) for ranks in (1, 2, 4, 8)}
            yield {
                "stored": stored,
                "recipe": recipe,
                "layer": layer,
                "bytes_over_share_by_tp": {ranks: round(one.over_share, 3) for ranks, one in found.items()},
                "host_waits": max(one.waits for one in found.values()),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--inner", type=int, default=6144, help="the dense MLP's width")
    parser.add_argument("--expert-inner", type=int, default=768, help="an expert's width; ranks cut its blocks")
    parser.add_argument("--experts", type=int, default=4)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    sizes = {key: value for key, value in vars(arguments).items() if key != "save"}
    results = []
    for row in rows_of(**sizes):
        print_row(row)
        results.append(row)
    save(arguments.save, results, **sizes)


if __name__ == "__main__":
    main()
