"""Open a model folder or hub id by its configs and safetensors headers. No weight is read, no code is run."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from vllm_mixedq.checkpoints.checkpoint import Checkpoint, read_quantization
from vllm_mixedq.checkpoints.formats.base import Reader
from vllm_mixedq.checkpoints.headers import TensorIndex, TensorInfo, read_headers
from vllm_mixedq.errors import CheckpointError, did_you_mean, printable, quoted
from vllm_mixedq.utils.formatting import cause_of

_CONFIG = "config.json"
_MODELOPT_FILE = "hf_quant_config.json"
_GPTQ_AND_AWQ_FILES = ("quantize_config.json", "quant_config.json")
_INDEX = "model.safetensors.index.json"


class Location(NamedTuple):
    """A model's folder, or its hub id with the revision that is wanted and the cache that holds it."""

    model: str
    revision: str | None = None
    cache_dir: str | None = None


def open_checkpoint(model: str, *, fetch_headers: bool, revision: str | None = None) -> Checkpoint:
    """Return the checkpoint of a folder or a hub id.

    With `fetch_headers`, the headers of a quantized hub model that is not cached are read from the hub.
    """
    is_local = os.path.isdir(model)
    if is_local and revision is not None:
        raise CheckpointError(f"{quoted(model)} is a folder, and only a hub id has revisions. Leave out --revision.")
    folder = Path(model) if is_local else _hub_folder(model, revision)
    config = read_json(folder / _CONFIG)
    tensors = index_folder(folder, may_be_partial=not is_local)
    # A model whose weights are cached came with its side files, so the hub need not be asked.
    reader = reader_for(Location(model, revision), config, tensors, may_fetch=not any(folder.glob("*.safetensors")))
    if not tensors and not is_local and fetch_headers and reader is not None:
        tensors = _hub_headers(model, revision)
    return Checkpoint(reader, tensors)


def headers_from_hub(model: str, revision: str | None) -> tuple[Path, Checkpoint]:
    """Return the cached folder of a hub model's config, and its checkpoint, without downloading its weights."""
    folder, tensors = _hub_folder(model, revision), _hub_headers(model, revision)
    reader = reader_for(Location(model, revision), read_json(folder / _CONFIG), tensors, may_fetch=True)
    return folder, Checkpoint(reader, tensors)


def reader_for(location: Location, config: dict[str, Any], tensors: TensorIndex, *, may_fetch: bool) -> Reader | None:
    """Read the model's quantization config, from a side file where `config` lacks it.

    Without `may_fetch`, the hub is asked only for a file that the config shows to be needed.
    """
    block = config.get("quantization_config")
    is_incomplete = (
        isinstance(block, dict) and block.get("quant_algo") == "MIXED_PRECISION" and "quantized_layers" not in block
    )
    side_file = _side_file(location, _MODELOPT_FILE, may_fetch or is_incomplete) if is_incomplete or not block else None
    if side_file is not None:
        return read_quantization({"quantization_config": read_json(side_file)}, printable(str(side_file)))
    reader = read_quantization(config, printable(os.path.join(location.model, _CONFIG)))
    # Such a file may also be left over beside 16-bit weights.
    if reader is None and (not tensors or any("qweight" in leaves for leaves in tensors.modules.values())):
        for name in _GPTQ_AND_AWQ_FILES:
            if side_file := _side_file(location, name, may_fetch):
                return _read_gptq_or_awq(side_file)
    return reader


def _read_gptq_or_awq(path: Path) -> Reader | None:
    """Return the reader for a side file of AutoGPTQ's or AutoAWQ's, or None if it is another tool's.

    Their first releases do not name their method.
    """
    block = read_json(path)
    if "bits" not in block and "w_bit" not in block:
        return None
    method = "awq" if "zero_point" in block else "gptq"
    return read_quantization({"quantization_config": {"quant_method": method} | block}, printable(str(path)))


def _side_file(location: Location, name: str, may_fetch: bool) -> Path | None:
    if os.path.isdir(location.model):
        path = Path(location.model, name)
        return path if path.is_file() else None
    return _hub_file(location, name, must_exist=False) if may_fetch else _cached_file(location, name)


def tensors_at_hand(location: Location) -> TensorIndex:
    """Index a folder, or a hub model's cached files, without asking the network."""
    if os.path.isdir(location.model):
        return index_folder(Path(location.model))
    cached = _cached_file(location, _CONFIG)
    return index_folder(cached.parent, may_be_partial=True) if cached else TensorIndex()


def index_folder(folder: Path, *, may_be_partial: bool = False) -> TensorIndex:
    """Index the safetensors files that vLLM would load. A folder with none gives an empty index."""
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / _INDEX).is_file():
        own = [file for file in files if not file.name.startswith(("consolidated", "adapter", "._"))]
        return TensorIndex() if may_be_partial and any("-of-" in file.name for file in own) else read_headers(own)
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise CheckpointError(f"{printable(str(folder / _INDEX))} has no `weight_map`. Download it again.")
    files = [folder / file for file in sorted(set(weight_map.values()))]
    if may_be_partial and not all(file.exists() for file in files):
        return TensorIndex()
    return read_headers(files, weight_map)


def read_json(path: Path) -> dict[str, Any]:
    """Return one of a model's JSON files, read as Transformers reads it: in UTF-8, and a repeated key's last value."""
    name = printable(str(path))
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
    except OSError as failure:
        raise CheckpointError(f"cannot read {name}: {failure.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as failure:
        raise CheckpointError(
            f"{name}: invalid JSON, or not plain UTF-8, so Transformers cannot read it ({cause_of(failure)}). "
            "Restore the model's own file."
        ) from None
    if not isinstance(data, dict):
        raise CheckpointError(f"{name} is not a JSON object. Restore the model's own file.")
    return data


def _hub_folder(model: str, revision: str | None) -> Path:
    if os.path.exists(model) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise CheckpointError(
            f"{quoted(model)} is not a folder.{_near_folder(model)} Give a model's folder or its hub id."
        )
    path = _hub_file(Location(model, revision), _CONFIG, must_exist=True)
    assert path is not None
    return path.parent


def _cached_file(location: Location, name: str) -> Path | None:
    # Imported here, since a local folder is explained in less time than these imports take.
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(location.model, name, location.cache_dir, location.revision)
    except ValueError:  # not a hub id either: vLLM also loads from object stores
        return None
    return Path(cached) if isinstance(cached, str) else None


def _hub_file(location: Location, name: str, *, must_exist: bool) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    model, revision, cache_dir = location
    try:
        cached = try_to_load_from_cache(model, name, cache_dir, revision)
        if isinstance(cached, str):
            return Path(cached)
        if not must_exist and cached is not None:  # the cache knows that there is no such file
            return None
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache_dir))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError, ValueError) as failure:
        if isinstance(failure, errors.EntryNotFoundError) and not must_exist:
            return None
        raise _hub_error(model, f"{name} at revision {quoted(revision)}" if revision else name, failure) from None


def _hub_headers(model: str, revision: str | None) -> TensorIndex:
    from huggingface_hub import errors, get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model, revision=revision).files_metadata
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
    # With no network, the hub library's own text is advice about that alone.
    cause = cause_of(failure).partition(". ")[0]
    return CheckpointError(
        f"{quoted(model)} is not a folder in {printable(os.getcwd())}.{_near_folder(model)} "
        f"Taken as a hub id, {what} could not be fetched from the hub ({cause}). "
        "Check the path or the id; a hub model needs the network, and a gated one `hf auth login`."
    )


def _near_folder(model: str) -> str:
    """Return a sentence that suggests a model's folder beside this path, or nothing."""
    parent, name = os.path.split(model.rstrip("/"))
    with contextlib.suppress(OSError, ValueError):
        models = [one for one in os.listdir(parent or ".") if os.path.isfile(os.path.join(parent, one, _CONFIG))]
        return printable(did_you_mean(name, set(models) - {name}))
    return ""
