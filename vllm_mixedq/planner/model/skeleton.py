"""Build Transformers' model with no weights, and find where each of them lies in the checkpoint."""

from typing import Any

import torch
from torch import nn

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.errors import CheckpointError, MixedqError, UnsupportedError, quoted
from vllm_mixedq.planner.model import units
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.planner.model.modules import Experts, Matrix, TensorSource
from vllm_mixedq.utils.formatting import cause_of

_EXPERT_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Skeleton:
    """Transformers' model on the meta device, with a `Matrix` in place of each linear layer."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype) -> None:
        self._files = files
        self.network, served = _build(files, dtype)
        self.served_dtype = served
        self.config = self.network.config.get_text_config()
        self.prefix, self.layers = self._decoder_layers()
        self.on_disk = self._names_on_disk()
        """From a tensor's name in `network` to its name in the checkpoint."""
        self._modules = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in self.on_disk.items()}
        self.units: list[units.Unit] = []
        self.embedding_module = self.network.get_input_embeddings()
        paths = {module: path for path, module in self.network.named_modules()}
        embedding_path, head_path = paths[self.embedding_module], paths[self.network.get_output_embeddings()]
        self.is_tied = f"{head_path}.weight" in self.network.all_tied_weights_keys
        if self.is_tied and embedding_path not in self._modules and head_path in self._modules:
            self._modules[embedding_path] = self._modules[head_path]
        name = self._module_on_disk(embedding_path)
        rows, cols = self.embedding_module.weight.shape
        self.embedding = Matrix(name, rows, cols, TensorSource(name, f"{name}.weight"))
        del self.embedding_module.weight
        self.embedding_module.weight = self.embedding.weight
        self.units.append(units.lone_unit(self.embedding, embedding_path, None, roles.LayerKind.EMBEDDING))
        for layer_idx, layer in enumerate(self.layers):
            self._replace_matrices(layer_idx, layer)
        self.head = self._replace_linear(head_path, self.embedding.source if self.is_tied else None)
        self.units.append(units.lone_unit(self.head, head_path, None, roles.LayerKind.HEAD))

    def _decoder_layers(self) -> tuple[str, Any]:
        for path, module in self.network.named_modules():
            is_stack = isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers
            if is_stack and roles.protection_of(path) is None:
                return path, module
        raise self.unsupported("its decoder layers are not one list")

    def unsupported(self, why: str) -> UnsupportedError:
        """Return the error for an architecture that cannot be run a layer at a time."""
        return UnsupportedError(
            f"{quoted(self._files.source)} ({type(self.network).__name__}) cannot be run a layer at a time: {why}. "
            "It can still be served with a recipe that is written by hand."
        )

    def _names_on_disk(self) -> dict[str, str]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        renamings = [step for step in get_model_conversion_mapping(self.network) if isinstance(step, WeightRenaming)]
        paths = {path for path, _ in self.network.named_modules()}
        root = self.network.base_model_prefix
        found = {}
        for name in self._files.tensors:
            renamed, _ = rename_source_key(name, renamings, [])
            spellings = renamed, name, f"{root}.{renamed}"
            found[next((key for key in spellings if key.rpartition(".")[0] in paths), renamed)] = name
        return found

    def _module_on_disk(self, path: str) -> str:
        if path not in self._modules:
            raise self.missing(f"{path}.weight")
        return self._modules[path]

    def missing(self, tensor: str) -> MixedqError:
        """Return the error for a tensor that the checkpoint lacks under that name."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, rename_source_key

        converters = [step for step in get_model_conversion_mapping(self.network) if isinstance(step, WeightConverter)]
        converted = (rename_source_key(key, [], converters) for key in self.on_disk if ".experts." not in key)
        if source := next((pattern for _, pattern in converted if pattern), None):
            return self.unsupported(f"Transformers rearranges its tensors {quoted(source)} as it loads them")
        return CheckpointError(f"{quoted(self._files.source)} lacks the tensor {quoted(tensor)}. {DAMAGED}")

    def _replace_matrices(self, layer_idx: int, layer: nn.Module) -> None:
        """Replace a decoder layer's linear layers and experts, and record their units."""
        linears: dict[str, Matrix] = {}
        experts: list[units.Unit] = []
        for path, module in list(layer.named_modules(prefix=f"{self.prefix}.{layer_idx}")):
            # A subclass with a forward of its own, such as a router, stays as it is.
            if type(module).forward is nn.Linear.forward or type(module).__name__ in ("Conv1D", "FalconLinear"):
                linears[path] = self._replace_linear(path)
            elif hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"):
                experts += self._replace_experts(path, module, layer_idx)
        self.units += units.linear_units(linears, layer_idx, self._files.checkpoint.tensors, self.config) + experts

    def _replace_linear(self, path: str, tied_to: TensorSource | None = None) -> Matrix:
        module = self.network.get_submodule(path)
        is_transposed = not isinstance(module, nn.Linear)
        rows, cols = module.weight.shape[::-1] if is_transposed else module.weight.shape
        name = self._modules.get(path, path) if tied_to else self._module_on_disk(path)
        source = tied_to or TensorSource(name, f"{name}.weight", is_transposed)
        matrix = Matrix(name, rows, cols, source, module.bias is not None)
        self.network.set_submodule(path, matrix)
        return matrix

    def _replace_experts(self, path: str, stacked: Any, layer_idx: int) -> list[units.Unit]:
        first_leaf = "gate_up_proj" if stacked.has_gate else "up_proj"
        count, hidden, inner = stacked.down_proj.shape
        hidden, inner = (inner, hidden) if stacked.is_transposed else (hidden, inner)
        own = slice(0 if stacked.has_gate else 1, None)
        shapes = [(inner, hidden), (inner, hidden), (hidden, inner)][own]
        leaves = next((names[own] for names in _EXPERT_LEAVES if f"{path}.0.{names[-1]}" in self._modules), None)
        experts = []
        if leaves is not None:
            name = self._modules[f"{path}.0.{leaves[-1]}"].rsplit(".", 2)[0]
            for number in range(count):
                modules = [self._module_on_disk(f"{path}.{number}.{leaf}") for leaf in leaves]
                pairs = zip(modules, shapes, strict=True)
                experts.append([Matrix(m, *shape, TensorSource(m, f"{m}.weight")) for m, shape in pairs])
        else:
            first, down = (self._stacked_tensor(f"{path}.{leaf}") for leaf in (first_leaf, "down_proj"))
            name = down.removesuffix(".weight").rpartition(".")[0].removesuffix(".experts") + ".experts"
            halves = [(0, inner, 1), (inner, 2 * inner, 1)]
            halves = halves if stacked.is_concatenated else [(0, 2 * inner, 2), (1, 2 * inner, 2)]
            places = [*((first, rows) for rows in halves[: len(shapes) - 1]), (down, (0, hidden, 1))]
            for number in range(count):
                sources = [
                    TensorSource(t.removesuffix(".weight"), t, stacked.is_transposed, number, r) for t, r in places
                ]
                triples = zip(_EXPERT_LEAVES[0][own], shapes, sources, strict=True)
                experts.append([Matrix(f"{name}.{number}.{leaf}", *shape, source) for leaf, shape, source in triples])
        self.network.set_submodule(path, Experts(stacked, experts))
        return units.expert_units(name, experts, layer_idx, self._files.checkpoint.tensors)

    def _stacked_tensor(self, key: str) -> str:
        if key in self.on_disk:
            return self.on_disk[key]
        if f"{key}_blocks" in self.on_disk:
            raise self.unsupported("its experts are packed in blocks")
        raise self.missing(key)


def _build(files: ModelFiles, dtype: torch.dtype) -> tuple[Any, str]:
    """Return the model with no weights, and the 16-bit type that its config asks for."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=files.trust_remote_code)
        served = "float16" if config.dtype in (torch.float16, "float16") else "bfloat16"
        # Buffers, such as rotary frequencies, are computed and not stored, so they are built for real.
        with init_empty_weights(include_buffers=False):
            network = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=files.trust_remote_code)
    except (ValueError, KeyError, OSError, ImportError) as failure:
        needs_trust = not files.trust_remote_code and _has_own_code(files)
        fix = "Pass --trust-remote-code if you trust it." if needs_trust else "Check config.json."
        raise CheckpointError(
            f"Transformers cannot build {quoted(files.source)} as a language model ({cause_of(failure)}). {fix}"
        ) from None
    return network.eval().requires_grad_(False), served


def _has_own_code(files: ModelFiles) -> bool:
    """Return whether config.json names classes in the model's own Python files."""
    return "auto_map" in read_json(files.folder / "config.json")
