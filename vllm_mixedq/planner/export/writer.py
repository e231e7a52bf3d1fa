"""Write the tensors of an export, a decoder layer at a time."""

import torch
from torch import Tensor

from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.checkpoints.storage import Storage
from vllm_mixedq.planner.export import checks
from vllm_mixedq.planner.export.ct_tensors import module_tensors
from vllm_mixedq.planner.export.folder.output_folder import OutputFolder
from vllm_mixedq.planner.export.folder.replacement import CONFIG
from vllm_mixedq.planner.export.rounding import RoundedLayer
from vllm_mixedq.planner.model import weights
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans


class CheckpointWriter:
    """Writes what was rounded, and then every tensor of the source that it does not replace."""

    def __init__(self, model: Model, plans: MatrixPlans, out: OutputFolder) -> None:
        self._model, self._plans, self._out = model, plans, out
        self.replaced: set[str] = set()
        """The source's tensors that are not to be copied."""
        config = read_json(model.files.folder / CONFIG)
        self._is_shared = checks.shares_one_table(model, plans)
        self._is_untied = model.is_tied and not self._is_shared
        is_fp16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
        self._dtype = torch.float16 if is_fp16 else torch.bfloat16

    def add(self, layer_idx: int | None, done: RoundedLayer) -> None:
        model, units = self._model, self._model.units_in(layer_idx)
        # Stacked experts are written one by one, and then all of the layer's are.
        is_unstacked = any(matrix in done.weights for unit in units if unit.num_experts for matrix in unit.matrices)
        for unit in units:
            for matrix in unit.matrices:
                plan = self._plans[matrix][0]
                if matrix is model.head and self._is_shared:
                    if model.embedding in done.weights:
                        self.replaced.add(f"{matrix.name}.weight")
                    continue
                is_moved = (is_unstacked and unit.num_experts) or (self._is_untied and matrix is model.embedding)
                tensors: dict[str, Tensor]
                if matrix in done.weights:
                    tensors = module_tensors(done.weights[matrix], plan.input, done.input_scales.get(matrix))
                elif plan.storage or is_moved:
                    weight = model.read(matrix)
                    weight = weight.T if unit.is_transposed else weight
                    tensors = {"weight": weight.to(self._dtype) if plan.storage else weight}
                else:
                    continue
                self._out.add({f"{matrix.name}.{leaf}": tensor for leaf, tensor in tensors.items()})
                self.replaced |= {f"{matrix.name}.weight"}
                if matrix is not model.head or not model.is_tied:
                    self.replaced.add(matrix.source.tensor)
                if plan.storage:
                    self._replace_stored(matrix.source.module, plan.storage)
        self._out.add(done.tensors)
        self.replaced |= set(done.tensors)

    def add_the_rest(self) -> None:
        """Copy every tensor that was not replaced. The config describes only units, so any other is dequantized."""
        files = self._model.files
        for module, storage in checks.quantized_outside_units(self._model).items():
            self._out.add({f"{module}.weight": weights.dequantized(files, module).to(self._dtype)})
            self._replace_stored(module, storage)
        for name in files.tensors:
            if name not in self.replaced:
                self._out.add({name: files.read(name)})

    def _replace_stored(self, module: str, storage: Storage) -> None:
        names = weights.tensor_names(self._model.files, module)
        self.replaced |= {name for leaf, name in names.items() if storage.role_of(leaf)}
