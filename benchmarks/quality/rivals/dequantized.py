"""What the rivals' scripts share. They run in the rivals' own environment, which does not have vllm_mixedq."""

import argparse
import importlib.metadata
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

GROUP_SIZE = 64
SCALE_BITS = 16


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path, help="the base model's folder")
    parser.add_argument("samples", type=Path, help="calibration token ids, as a JSON list of lists")
    parser.add_argument("output", type=Path)
    return parser


def read_samples(path: Path) -> Tensor:
    return torch.tensor(json.loads(path.read_text()))


def read_tensors(model: Path) -> dict[str, Tensor]:
    return {name: tensor for file in sorted(model.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def decoder_linears(network: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Return the decoder layers' linear layers by their weights' names."""
    modules = network.named_modules()
    return {f"{name}.weight": one for name, one in modules if isinstance(one, torch.nn.Linear) and ".layers." in name}


def codes_times_scales(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return a fake-quantized weight in float32, without the rounding to bfloat16 that our own rows are spared."""
    scales = scales.detach().float().repeat_interleave(GROUP_SIZE, dim=1)
    steps = weight.detach().float() / scales
    codes, limit = steps.round(), 2 ** (bits - 1)
    if not ((steps - codes).abs().max() < 0.1 and -limit <= codes.min() and codes.max() < limit):
        raise SystemExit(f"The rival's weights are not on a symmetric {bits}-bit grid, so their size is unknown.")
    return codes * scales


def versions_of(*packages: str) -> dict[str, str]:
    return {package: importlib.metadata.version(package) for package in packages}


def write_checkpoint(model: Path, output: Path, weights: dict[str, Tensor], **facts: Any) -> None:
    """Write the base model with `weights` in place of its own, and `facts` as `rival.json`."""
    partial = output.with_name(f"{output.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(model, partial, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = read_tensors(model) | {name: weight.contiguous() for name, weight in weights.items()}
    save_file(tensors, partial / "model.safetensors", {"format": "pt"})
    (partial / "rival.json").write_text(json.dumps(facts))
    partial.rename(output)
