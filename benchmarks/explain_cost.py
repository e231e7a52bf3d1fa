"""What does `explain` cost: for one layer, for very many listed layers or rules, and for very large models?"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import median_seconds, print_row, save

from vllm_mixedq import explain

LLAMA_405B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 163840,
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
DEEPSEEK_RECIPE = r"{dynamic: {'+:.*\.[1-3]\d\.mlp\.experts': int4_g128, '+:.*\.experts.*down_proj': int6_g64}}"
# As many as the largest published ModelOpt config.
NUM_ENTRIES = 22_422
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
}


def command_cost(*arguments: object) -> tuple[float, float]:
    """Return the seconds and the peak GiB of `mixedq explain`, from the interpreter's start."""
    start = time.perf_counter()
    command = [Path(sys.executable).with_name("mixedq"), "explain", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("mixedq explain failed")
    return round(time.perf_counter() - start, 2), round(usage.ru_maxrss / 2**20, 2)


def listed_model(folder: Path, count: int) -> list[str]:
    names = [f"model.layers.{n // 384}.moe.experts.{n // 3 % 128}.w{n % 3 + 1}" for n in range(count)]
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in names}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return names


def per_expert_cost(folder: Path) -> dict[str, float]:
    """Return the CPU seconds that `explain` takes with a `.*` rule for each expert, once vLLM is imported."""

    def seconds(num_layers: int) -> float:
        (folder / "config.json").write_text(json.dumps(QWEN3_30B_A3B | {"num_hidden_layers": num_layers}))
        experts = itertools.product(range(num_layers), range(QWEN3_30B_A3B["num_experts"]))
        rules = {rf"+:.*layers\.{layer}\..*experts\.{expert}\.": "int8_g64" for layer, expert in experts}
        start = time.process_time()
        explain(folder, {"weight": "int4_g64", "dynamic": rules}, target="sm90")
        return time.process_time() - start

    seconds(1)
    few, whole, many = (statistics.median(seconds(num_layers) for _ in range(3)) for num_layers in (5, 48, 50))
    return {"6144_rules_cpu_seconds": round(whole, 2), "cost_of_ten_times_the_rules": round(many / few, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(LLAMA_405B))
        one_layer, _ = command_cost(folder, "--layer", "model.layers.7.self_attn.q_proj")
        whole_seconds, whole_gib = command_cost(folder, "--target", "sm90", "--tp", 8)
        (folder / "config.json").write_text(json.dumps(DEEPSEEK_V3))
        moe_seconds, moe_gib = command_cost(folder, "--recipe", DEEPSEEK_RECIPE, "--target", "sm90", "--tp", 8)
        few, many = listed_model(folder / "few", NUM_ENTRIES), listed_model(folder / "many", 10 * NUM_ENTRIES)
        candidates = {
            "few": lambda: explain(folder / "few", target="sm100", layers=few),
            "many": lambda: explain(folder / "many", target="sm100", layers=many),
        }
        seconds = median_seconds(candidates, rounds=3)
        per_expert = per_expert_cost(folder)
    result = {
        "one_layer_seconds": one_layer,
        "llama_405b_seconds": whole_seconds,
        "llama_405b_peak_gib": whole_gib,
        "deepseek_v3_seconds": moe_seconds,
        "deepseek_v3_peak_gib": moe_gib,
        f"{NUM_ENTRIES}_entries_seconds": round(seconds["few"], 2),
        "cost_of_ten_times_the_entries": round(seconds["many"] / seconds["few"], 1),
        **per_expert,
    }
    print_row(result)
    save(arguments.save, result)


if __name__ == "__main__":
    main()
