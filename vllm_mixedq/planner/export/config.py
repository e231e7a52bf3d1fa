"""The config.json of an export."""

from typing import Any

from vllm_mixedq.checkpoints import vllm_models
from vllm_mixedq.checkpoints.formats import compressed_tensors_writer as ct_writer
from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.planner.export import checks
from vllm_mixedq.planner.export.folder.replacement import CONFIG
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans


def export_config(model: Model, plans: MatrixPlans, *, has_kv_scales: bool) -> dict[str, Any]:
    """Return the source's config, with the quantization config that describes `plans` in place of its own."""
    config = read_json(model.files.folder / CONFIG)
    is_shared = checks.shares_one_table(model, plans)
    holders = [config, *(value for key, value in config.items() if key == "text_config" and value)]
    old = [holder.pop(key, None) or {} for holder in holders for key in ("quantization_config", "compression_config")]
    has_kv_scales |= any(section.get("kv_cache_scheme") for section in old)
    if model.is_tied and not is_shared:
        for holder in holders:
            holder["tie_word_embeddings"] = False
    paths = {module: path for path, module in model.network.named_modules()}
    paths[model.embedding] = paths[model.network.get_input_embeddings()]
    modules = []
    for matrix in plans:
        weight, input = (None, None) if matrix is model.head and is_shared else checks.schemes_of(matrix, plans)
        # Transformers has no module for one of its stacked experts, or for a matrix that it cuts into several.
        is_module = matrix in paths and not paths[matrix].rpartition(".")[2].isdigit()
        other_names = [paths[matrix] if is_module else None, vllm_models.prefix_of(model.config, matrix.name)]
        if matrix is model.embedding and weight and _is_only_table(model):
            other_names.append("VocabParallelEmbedding")  # Several of vLLM's models give theirs no name.
        modules.append(
            ct_writer.ExportedModule(matrix.name, weight, input, matrix.cols, tuple(filter(None, other_names)))
        )
    modules += _outside_the_plans(model, plans)
    kv_cache_scheme = ct_writer.KV_CACHE_SCHEME if has_kv_scales else None
    return config | {"quantization_config": ct_writer.quantization_config(modules, kv_cache_scheme)}


def _is_only_table(model: Model) -> bool:
    """Say whether nothing on disk but the embedding and the head has a row for each token."""
    modules = model.files.checkpoint.tensors.modules
    tables = {
        name for name in modules if any(info.shape[:1] == (model.embedding.rows,) for info in modules[name].values())
    }
    return tables <= {model.embedding.name, model.head.name}


def _outside_the_plans(model: Model, plans: MatrixPlans) -> list[ct_writer.ExportedModule]:
    """Return the source's other matrices, such as routers, stacks and a tower's, which no target may match."""
    planned = {matrix.name for matrix in plans}
    return [
        ct_writer.ExportedModule(name, None, None, weight.shape[-1])
        for name, tensors in model.files.checkpoint.tensors.modules.items()
        if name not in planned and (weight := tensors.get("weight")) and len(weight.shape) in (2, 3)
    ]
