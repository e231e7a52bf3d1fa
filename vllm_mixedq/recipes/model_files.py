"""Open a model folder or hub id by its configs and safetensors headers. No weight is read, no code is run."""

import os
from pathlib import Path
from typing import Any

from vllm_mixedq.errors import CheckpointError, printable, quoted
from vllm_mixedq.recipes.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.recipes.documents import parse_json, read_text
from vllm_mixedq.recipes.formats.base import Reader
from vllm_mixedq.recipes.headers import TensorIndex, TensorInfo, read_headers

MAX_CONFIG_BYTES = 64 << 20

_CONFIG = "config.json"
_SIDE_FILE = "hf_quant_config.json"
_INDEX = "model.safetensors.index.json"


def open_checkpoint(model: str, *, fetch_headers: bool) -> Checkpoint:
    """With `fetch_headers`, the headers of a quantized hub model that is not cached are read from the hub."""
    is_local = os.path.isdir(model)
    folder = Path(model) if is_local else _hub_folder(model)
    reader = reader_for(model, _read_json(folder / _CONFIG))
    tensors = index_folder(folder, may_be_partial=not is_local)
    if not tensors and not is_local and fetch_headers and reader is not None:
        tensors = _hub_headers(model)
    return Checkpoint(reader, tensors)


def reader_for(model: str, config: dict[str, Any], *, has_side_file_merged: bool = False) -> Reader | None:
    """Read the model's quantization config, from ModelOpt's side file where `config` lacks it."""
    block = config.get("quantization_config")
    is_incomplete = (
        isinstance(block, dict) and block.get("quant_algo") == "MIXED_PRECISION" and "quantized_layers" not in block
    )
    if is_incomplete or (block is None and not has_side_file_merged):
        side_file = Path(model, _SIDE_FILE) if os.path.isdir(model) else _hub_file(model, _SIDE_FILE, must_exist=False)
        if side_file is not None and side_file.is_file():
            return read_quantization({"quantization_config": _read_json(side_file)}, printable(str(side_file)))
    return read_quantization(config, printable(os.path.join(model, _CONFIG)))


def tensors_at_hand(model: str, revision: str | None = None) -> TensorIndex:
    """Index a folder, or a hub model's cached files, without asking the network."""
    if os.path.isdir(model):
        return index_folder(Path(model))
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, _CONFIG, revision=revision)
    except ValueError:  # not a hub id either: vLLM also loads from object stores
        cached = None
    return index_folder(Path(cached).parent, may_be_partial=True) if isinstance(cached, str) else TensorIndex()


def index_folder(folder: Path, *, may_be_partial: bool = False) -> TensorIndex:
    """Index the safetensors files that vLLM would load. A folder with none gives an empty index."""
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / _INDEX).is_file():
        own = [file for file in files if not file.name.startswith(("consolidated", "adapter", "._"))]
        return TensorIndex() if may_be_partial and "-of-" in str(own) else read_headers(own)
    weight_map = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise CheckpointError(f"{printable(str(folder / _INDEX))} has no `weight_map`. Download it again.")
    files = [folder / file for file in sorted(set(weight_map.values()))]
    if may_be_partial and not all(file.exists() for file in files):
        return TensorIndex()
    return read_headers(files, weight_map)


def _read_json(path: Path) -> dict[str, Any]:
    name = printable(str(path))
    data = parse_json(read_text(path, MAX_CONFIG_BYTES, CheckpointError), name, CheckpointError)
    if not isinstance(data, dict):
        raise CheckpointError(f"{name} is not a JSON object. Restore the model's own file.")
    return data


def _hub_folder(model: str) -> Path:
    if os.path.exists(model) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise CheckpointError(f"{quoted(model)} is not a folder. Give a model's folder or its hub id.")
    path = _hub_file(model, _CONFIG, must_exist=True)
    assert path is not None
    return path.parent


def _hub_file(model: str, name: str, *, must_exist: bool) -> Path | None:
    # Imported here, since a local folder is explained in less time than these imports take.
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, name)
        if isinstance(cached, str):
            return Path(cached)
        if not must_exist and (cached is not None or _is_downloaded(model)):
            return None
        return Path(hf_hub_download(model, name))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError, ValueError) as failure:
        if isinstance(failure, errors.EntryNotFoundError) and not must_exist:
            return None
        raise _hub_error(model, name, failure) from None


def _is_downloaded(model: str) -> bool:
    """A model whose weights are cached came with its side file, so the hub need not be asked."""
    return any(_hub_folder(model).glob("*.safetensors"))


def _hub_headers(model: str) -> TensorIndex:
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model).files_metadata
    except errors.NotASafetensorsRepoError:
        return TensorIndex()
    except (errors.HfHubHTTPError, errors.SafetensorsParsingError, OSError) as failure:
        raise _hub_error(model, "the safetensors headers", failure) from None
    return TensorIndex(
        {
            name: TensorInfo(tensor.dtype, tuple(tensor.shape), file)
            for file, metadata in files.items()
            for name, tensor in metadata.tensors.items()
        }
    )


def _hub_error(model: str, what: str, failure: Exception) -> CheckpointError:
    cause = printable(str(failure).strip().partition("\n")[0])
    return CheckpointError(
        f"{quoted(model)} is not a folder, and {what} could not be fetched from the hub ({cause}). "
        "Check the name; a gated model needs `hf auth login`."
    )
