"""See, or replace, the keys and values that a decoder layer writes to its KV cache."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from vllm_mixedq.planner.model.source.files import ModelFiles

OnUpdate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Gets `[samples, heads, tokens, head size]` keys and values, and returns those that attention then reads.

Under MLA they are the latent and the rotary part of the key.
"""

# What Transformers calls the cache depends on the release and the model.
_CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")


@contextlib.contextmanager
def intercepting(layer: nn.Module, config: Any, on_update: OnUpdate) -> Iterator[list[None]]:
    """Give the layer's attention an empty cache that passes each update through `on_update`, until the block ends.

    The list that this yields gets an entry for each update.
    """
    from transformers import DynamicCache

    updates: list[None] = []

    def update(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        updates.append(None)
        return on_update(keys, values)

    def give_cache(name: str, position: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A real cache, since attention may also ask it for its length, or store an indexer's keys.
        cache = DynamicCache(config=config)
        cache.update = update
        if position < len(args):
            return (*args[:position], cache, *args[position + 1 :]), kwargs
        return args, kwargs | {name: cache}

    with contextlib.ExitStack() as hooks:
        for module in layer.modules():
            names = list(inspect.signature(module.forward).parameters) if "Attention" in type(module).__name__ else []
            if name := next((name for name in _CACHE_NAMES if name in names), None):
                hook = functools.partial(give_cache, name, names.index(name))
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield updates


def stored_scale(files: ModelFiles, layer_prefix: str, *, is_key: bool) -> Tensor | None:
    """Return a decoder layer's static scale for its keys or values, or one for each head, if the checkpoint has it."""
    leaves = ("k_scale" if is_key else "v_scale", "kv_scale")
    modules = files.checkpoint.tensors.modules.items()
    names = (f"{m}.{leaf}" for m, own in modules if m.startswith(layer_prefix) for leaf in leaves if leaf in own)
    name = next(names, None)
    return None if name is None else files.read(name).float().squeeze()
