"""Engines that run a recipe, and a look inside them."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import start_engine
from tests.support.models import load_reference

CHECKPOINTS = Path(__file__).parents[1] / "fixtures" / "checkpoints"


@contextmanager
def serve(model, recipe=None, **arguments):
    overrides = {} if recipe is None else {"mixedq": recipe}
    defaults = {"quantization": "mixedq", "hf_overrides": overrides, "skip_tokenizer_init": True, "max_model_len": 64}
    with start_engine(model, **defaults | arguments) as llm:
        yield llm


def _held_weights(model):
    weights = {}
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if getattr(method, "parts", None):
            layer = method.plan.layer
            shards = method.dequantize_weight(module).split([shard.local_rows for shard in layer.shards])
            for shard, values in zip(layer.shards, shards, strict=True):
                name = layer.names_on_disk(shard)[0]
                weights[name] = torch.cat([weights[name], values]) if name in weights else values
    return weights


def held_weights(llm):
    """For each rank, the float32 weight of each module that runs on our method, by its checkpoint name."""
    return llm.apply_model(_held_weights)


def parameter_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def built_layers(llm):
    """What really runs, read off the multiplications: (layer, weight, input, kernel) for each."""
    from vllm_mixedq.schemes.names import name_of

    def look(model):
        found = []
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if not hasattr(method, "plans") or method.plans[0].layer.is_experts:
                continue
            for spec in [getattr(part, "spec", None) for part in getattr(method, "parts", [None])]:
                runs = (
                    (name_of(spec.weight), name_of(spec.input), spec.kernel)
                    if spec
                    else ("none", "none", "unquantized")
                )
                found.append((method.plans[0].layer.name, *runs))
        return found

    return llm.apply_model(look)[0]


def reference_with(folder, weights):
    """The checkpoint in Transformers, with some modules' weights replaced."""
    model = load_reference(folder)
    for name, values in weights.items():
        module = model.get_submodule(name)
        module.weight.data = values if isinstance(module, torch.nn.Linear) else values.T
    return model


def fp8_rounded(values, height, width):
    """FP8 rounding block by block, written without the package."""
    result = torch.empty_like(values, dtype=torch.float32)
    for top in range(0, values.shape[0], height):
        for left in range(0, values.shape[1], width):
            block = values[top : top + height, left : left + width].float()
            scale = block.abs().max().clamp(min=1e-30) / 448
            result[top : top + height, left : left + width] = (block / scale).to(torch.float8_e4m3fn).float() * scale
    return result


def edited_copy(source, folder, tensors=None, config=None):
    """Copy a checkpoint, passing its tensors and its config through functions that change them in place."""
    shutil.copytree(source, folder)
    if tensors:
        loaded = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors(loaded)
        save_file({name: tensor.contiguous() for name, tensor in loaded.items()}, folder / "model.safetensors")
    if config:
        settings = json.loads((folder / "config.json").read_text())
        config(settings)
        (folder / "config.json").write_text(json.dumps(settings))
    return folder


def as_fp8_checkpoint(source, folder, block=None, input_scale=None, ignored=()):
    """Write a 16-bit checkpoint again as `quant_method: fp8`, per tensor or in blocks."""

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            module, weight = name.removesuffix(".weight"), tensors[name].float()
            if module in ignored:
                continue
            height, width = block or weight.shape
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
            spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{module}.weight_scale_inv" if block else f"{module}.weight_scale"] = (
                scales if block else scales[0, 0]
            )
            if input_scale:
                tensors[f"{module}.input_scale"] = torch.tensor(input_scale)

    settings = {
        "quant_method": "fp8",
        "activation_scheme": "static" if input_scale else "dynamic",
        "weight_block_size": block,
        "ignored_layers": list(ignored),
    }
    return edited_copy(source, folder, quantize, lambda config: config.update(quantization_config=settings))
