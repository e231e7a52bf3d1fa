"""Every row of the accuracy benchmark, by name."""

import fnmatch
from dataclasses import dataclass

KINDS = ("prose", "manuals", "code", "chat", "language")
MODELOPT_MENU = "int3_g64,int4_g64,int5_g64,int6_g64,int8_channel"


@dataclass(frozen=True)
class Row:
    """One quantized model, and the kinds of text that it is judged on."""

    name: str
    label: str
    """Rows with one label differ only in size."""
    tool: str
    """`mixedq`, `release`, `modelopt`, or a script in `rivals/`."""
    budget: float | None = None
    flags: tuple[str, ...] | None = ()
    """For `mixedq quantize` or the rival's script. With None there is no export, and the recipe is judged."""
    text: str = "data"
    """What it is calibrated on: `data`, the model's `own` text, or a `blend` of both."""
    is_moe: bool = False
    kinds: tuple[str, ...] = ("prose",)


def _kinds(bits: float) -> tuple[str, ...]:
    return KINDS if bits == 4.25 else ("prose",)


def _ours() -> list[Row]:
    rows = []
    for effort in ("normal", "best"):
        flags, label = ("--effort", effort, "--fold"), f"mixedq --effort {effort} --fold"
        rows += [Row(f"{effort}-{b}", label, "mixedq", b, flags, kinds=_kinds(b)) for b in (4.25, 5.0, 3.25)]
        rows.append(Row(f"{effort}-blend-4.25", f"{label} --blend", "mixedq", 4.25, flags, "blend", kinds=KINDS))
    rows.append(Row("own-4.25", "mixedq, no --data", "mixedq", 4.25, text="own", kinds=KINDS))
    rows.append(Row("own-fold-4.25", "mixedq --fold, no --data", "mixedq", 4.25, ("--fold",), "own", kinds=KINDS))
    return rows


def _release() -> list[Row]:
    rows = [Row(f"release-{b}", "the release", "release", b, kinds=_kinds(b)) for b in (4.25, 5.0, 3.25)]
    return [*rows, Row("release-own-4.25", "the release, no --data", "release", 4.25, text="own", kinds=KINDS)]


def _experts() -> list[Row]:
    tools = (
        ("", "mixedq", "mixedq", ()),
        ("fast-", "mixedq --effort fast", "mixedq", ("--effort", "fast")),
        ("release-", "the release", "release", ()),
    )
    return [
        Row(f"{prefix}moe-{b}", label, tool, b, flags, is_moe=True, kinds=("prose", "code", "chat"))
        for prefix, label, tool, flags in tools
        for b in (4.25, 3.25)
    ]


def _rivals() -> list[Row]:
    # F16 checks the conversion. On SmolLM2's 576 columns, IQ3_S falls back to types that bring it near 4.25 bits.
    types = {"F16": ("prose",), "IQ3_S": KINDS, "IQ4_XS": KINDS, "Q4_K_M": ("prose",), "Q5_K_M": ("prose",)}
    rows = [
        Row(f"llama-{name}", f"llama.cpp {name}", "llama_cpp", flags=("--type", name), kinds=kinds)
        for name, kinds in types.items()
    ]
    for tool, name, label, bits in (
        ("llm_compressor", "gptq", "llm-compressor GPTQ", 4),
        ("llm_compressor", "gptq", "llm-compressor GPTQ", 3),
        ("autoround", "autoround", "AutoRound", 4),
    ):
        size = bits + 0.25
        rows.append(Row(f"{name}-{size}", label, tool, size, ("--bits", str(bits)), kinds=_kinds(size)))
    return rows


def _like_for_like() -> list[Row]:
    planners = (("rtn", "mixedq plan", "mixedq"), ("modelopt", "ModelOpt's plan", "modelopt"))
    return [Row(f"{name}-{b}", label, tool, b, None) for name, label, tool in planners for b in (4.25, 5.0, 6.0)]


ROWS = {row.name: row for row in (*_ours(), *_release(), *_experts(), *_rivals(), *_like_for_like())}


def select(patterns: list[str]) -> list[Row]:
    """Return the rows that shell patterns name, in the patterns' order."""
    names = []
    for pattern in patterns:
        if not (found := fnmatch.filter(ROWS, pattern)):
            raise SystemExit(f"No row is named {pattern!r}. The rows are {', '.join(ROWS)}.")
        names += found
    return [ROWS[name] for name in dict.fromkeys(names)]
