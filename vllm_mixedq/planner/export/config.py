"""The config.json of an export."""

from typing import Any

from vllm_mixedq.checkpoints.formats import compressed_tensors_writer as ct_writer
from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.planner.export import checks
from vllm_mixedq.planner.export.replacement import CONFIG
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
    modules = []
    for matrix in plans:
        weight, input = (None, None) if matrix is model.head and is_shared else checks.schemes_of(matrix, plans)
        modules.append(ct_writer.ExportedModule(matrix.name, weight, input, matrix.cols))
    kv_cache_scheme = ct_writer.KV_CACHE_SCHEME if has_kv_scales else None
    return config | {"quantization_config": ct_writer.quantization_config(modules, kv_cache_scheme)}
