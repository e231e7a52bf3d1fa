"""Build the Transformers class that a checkpoint was saved from, with no weights."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.errors import CheckpointError, UnsupportedError, quoted
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.utils.formatting import cause_of

_MAX_ALLOCATED_VALUES = 1 << 26


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Accelerate allocates a parameter before it moves it to the meta device, which fails for a large stack."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn):
            on_meta = function(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() > _MAX_ALLOCATED_VALUES:
                return on_meta
        return function(*args, **kwargs)


def build_network(files: ModelFiles, dtype: torch.dtype) -> tuple[Any, str]:
    """Return the model on the meta device, and the 16-bit type that its config asks for."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=files.trust_remote_code)
        served = "float16" if config.dtype in (torch.float16, "float16") else "bfloat16"
        # Buffers, such as rotary frequencies, are computed and not stored, so they are built for real.
        with init_empty_weights(include_buffers=False), _LargeTensorsOnMeta():
            network = _from_config(config, dtype, files.trust_remote_code)
    except Exception as failure:  # A wrong value in a config can fail in any way, such as a division by zero.
        needs_trust = not files.trust_remote_code and "auto_map" in read_json(files.folder / "config.json")
        fix = "Pass --trust-remote-code if you trust it." if needs_trust else "Check config.json."
        raise CheckpointError(
            f"Transformers cannot build {quoted(files.source)} as a language model ({cause_of(failure)}). {fix}"
        ) from None
    if network.config.is_encoder_decoder:
        raise unsupported(files, network, "it has an encoder and a decoder")
    return network.eval().requires_grad_(False), served


def _from_config(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    import transformers

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    named = getattr(transformers, (config.architectures or [""])[0], None)
    is_own_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) is getattr(named, "config_class", None) and not is_own_code:
        assert named is not None
        network = named._from_config(config, dtype=dtype)
        # A decoder that was saved without its tied head still has one, in its embedding.
        is_decoder = is_causal and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if network.base_model is not network or not (is_decoder and getattr(config, "tie_word_embeddings", False)):
            return network
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not is_causal
    auto = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def decoder_layers(files: ModelFiles, network: Any) -> tuple[str, Any]:
    """Return the path and the list of the language model's layers."""
    lists = [
        (path, module)
        for path, module in network.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) and not is_in_tower(path)
    ]
    if not lists:
        raise unsupported(files, network, "its decoder layers are not one list")
    return max(lists, key=lambda entry: sum(parameter.numel() for parameter in entry[1].parameters()))


def is_in_tower(path: str) -> bool:
    protection = roles.protection_of(path)
    return protection is not None and protection.kind is roles.LayerKind.TOWER


def unsupported(files: ModelFiles, network: Any, why: str) -> UnsupportedError:
    """Return the error for an architecture that cannot be run a layer at a time."""
    return UnsupportedError(
        f"{quoted(files.source)} ({type(network).__name__}) cannot be run a layer at a time: {why}. "
        "It can still be served with a recipe that is written by hand."
    )
