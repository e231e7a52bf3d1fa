"""Layers that a catch-all rule leaves alone, told apart by their names."""

import re
from enum import StrEnum
from typing import NamedTuple


class LayerKind(StrEnum):
    """A kind of layer that catch-all rules leave alone. Scores files store the values, so they never change."""

    EMBEDDING = "an embedding"
    HEAD = "the output head"
    ROUTER = "a router"
    KV_B_PROJ = "MLA's kv_b_proj"
    READ_BY_THE_MODEL = "a layer whose weight the model reads itself"
    TOWER = "in a vision or audio tower"


_TOWER = re.compile(
    r"visual|vision|vit|audio|speech|sound|image|video|resampler|merger|mlp1|aligner|connector"
    r"|(embed_)?(vision|visual|audio|speech|image|video|sound)(_\w+)?|\w+_(tower|projector)|projector|vpm|apm"
)
_KINDS = {
    LayerKind.EMBEDDING: re.compile(r"(\w+_)?embed(ding|dings|_tokens\w*|_in|_positions)?|wte|wpe"),
    LayerKind.HEAD: re.compile(r"lm_head|head|embed_out|output|score|classifier"),
    LayerKind.ROUTER: re.compile(r"gate|router|\w+_router|\w*expert_gate|(prediction|correction)_coefs"),
    LayerKind.KV_B_PROJ: re.compile(r"kv_b_proj"),
    LayerKind.READ_BY_THE_MODEL: re.compile(r"wo_a"),
}


class Protection(NamedTuple):
    """A layer's kind, and the components of its name that a rule may spell to single it out."""

    kind: LayerKind
    words: tuple[str, ...]

    def is_singled_out_by(self, rule: str) -> bool:
        spelled = re.findall(r"\w+", re.sub(r"\\.", " ", rule.replace(r"\_", "_")))
        return any(word in spelled for word in self.words)


def protection_of(*names: str, kind: LayerKind | None = None) -> Protection | None:
    """Return why catch-all rules leave alone the layer that has these names, or None if they do not."""
    split = [name.split(".") for name in names]
    if towers := tuple(word for components in split for word in components if _TOWER.fullmatch(word)):
        return Protection(LayerKind.TOWER, towers)
    own_names = tuple(dict.fromkeys(components[-1] for components in split))
    if kind is not None:
        return Protection(kind, own_names)
    for components in split:
        # Some routers wrap their linear, as `router.layer` does.
        if len(components) > 1 and components[-2] == "router":
            return Protection(LayerKind.ROUTER, ("router",))
        if components[-2:] in (["indexer", "wk"], ["indexer", "weights_proj"]):
            return Protection(LayerKind.READ_BY_THE_MODEL, own_names)
        for named_kind, pattern in _KINDS.items():
            if pattern.fullmatch(components[-1]) and (components[-1] != "output" or len(components) <= 2):
                return Protection(named_kind, own_names)
    return None


def is_head(*names: str) -> bool:
    protection = protection_of(*names)
    return protection is not None and protection.kind is LayerKind.HEAD


def is_usually_16_bit(*names: str) -> bool:
    """Say whether quantization tools skip this layer without listing it."""
    protection = protection_of(*names)
    if protection is not None:
        return protection.kind not in (LayerKind.KV_B_PROJ, LayerKind.READ_BY_THE_MODEL)
    return any("norm" in name.rpartition(".")[2] or name.endswith("conv1d") for name in names)
