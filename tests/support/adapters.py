"""Random LoRA adapters in PEFT's format, and Transformers models that have them merged in."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8


def write_adapter(model_folder, folder, seed, targets=r"_proj\.weight"):
    """Return the request for the adapter, and its `B @ A` for each module."""
    from vllm.lora.request import LoRARequest

    generator = torch.Generator().manual_seed(seed)
    tensors, deltas = {}, {}
    for name, weight in load_file(Path(model_folder) / "model.safetensors").items():
        if re.search(targets, name):
            module, (rows, columns) = name.removesuffix(".weight"), weight.shape
            a = (torch.randn(RANK, columns, generator=generator) * columns**-0.5).half()
            b = (torch.randn(rows, RANK, generator=generator) * 0.2).half()
            tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            deltas[module] = b.float() @ a.float()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    leaves = sorted({module.rpartition(".")[2] for module in deltas})
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": leaves}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(folder.name, seed + 1, str(folder)), deltas


@torch.no_grad()
def merge(model, deltas):
    for module, delta in deltas.items():
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", module):
            experts, number = model.get_submodule(expert[1]), int(expert[2])
            gate, up = experts.gate_up_proj[number].chunk(2)
            {"gate": gate, "up": up, "down": experts.down_proj[number]}[expert[3]].add_(delta)
        else:
            model.get_submodule(module).weight.add_(delta)
    return model
