"""Layers that a catch-all rule leaves alone, told apart by their names."""

import re
from typing import NamedTuple

EMBEDDING, HEAD, ROUTER = "an embedding", "the output head", "a router"

_TOWER = re.compile(
    r"visual|vision|vit|audio|speech|sound|image|video|resampler|merger|mlp1|aligner|connector"
    r"|(embed_)?(vision|visual|audio|speech|image|video|sound)(_\w+)?|\w+_(tower|projector)|projector|vpm|apm"
)
_KINDS = {
    EMBEDDING: re.compile(r"(\w+_)?embed(ding|dings|_tokens\w*|_in|_positions)?|wte|wpe"),
    HEAD: re.compile(r"lm_head|head|embed_out|output|score|classifier"),
    ROUTER: re.compile(r"gate|router|\w+_router|\w*expert_gate"),
    "MLA's kv_b_proj": re.compile(r"kv_b_proj"),
}


class Protection(NamedTuple):
    """A layer's kind, and the components of its name that a rule may spell to single it out."""

    kind: str
    words: tuple[str, ...]

    def is_singled_out_by(self, rule: str) -> bool:
        spelled = re.findall(r"\w+", re.sub(r"\\.", " ", rule.replace(r"\_", "_")))
        return any(word in spelled for word in self.words)


def protection_of(*names: str, kind: str | None = None) -> Protection | None:
    """Take the names that one layer goes by, and say why it is protected, if it is."""
    split = [name.split(".") for name in names]
    if towers := tuple(word for components in split for word in components if _TOWER.fullmatch(word)):
        return Protection("in a vision or audio tower", towers)
    own_names = tuple(dict.fromkeys(components[-1] for components in split))
    if kind is not None:
        return Protection(kind, own_names)
    for components in split:
        # Some routers wrap their linear, as `router.layer` does.
        if len(components) > 1 and components[-2] == "router":
            return Protection(ROUTER, ("router",))
        for named_kind, pattern in _KINDS.items():
            if pattern.fullmatch(components[-1]) and (components[-1] != "output" or len(components) <= 2):
                return Protection(named_kind, own_names)
    return None


def is_head(*names: str) -> bool:
    protection = protection_of(*names)
    return protection is not None and protection.kind == HEAD


def is_usually_16_bit(*names: str) -> bool:
    """Say whether quantization tools skip this layer without listing it."""
    protection = protection_of(*names)
    if protection is not None:
        return protection.words != ("kv_b_proj",)
    return any("norm" in name.rpartition(".")[2] or name.endswith("conv1d") for name in names)
