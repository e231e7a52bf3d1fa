"""An export's model card: what it was made from and how, who loads it, and its measured KL."""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from vllm_mixedq import __version__
from vllm_mixedq.documents.files import MAX_FILE_BYTES
from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.utils import output
from vllm_mixedq.utils.formatting import cause_of, counted, format_bytes

if TYPE_CHECKING:
    from vllm_mixedq.planner.evaluation import Evaluation

README = "README.md"
BESIDE_A_README = "mixedq_card.md"
"""The card's name in a folder that has the user's own README."""
NAMES = (README, BESIDE_A_README)

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_TAGS = ("quantized", "compressed-tensors", "vllm", "mixedq")
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")
_MAX_LAYERS_NAMED = 3
# Markdown shows no comment. The first holds a checksum of the rest of the card, less its KL.
_SIGNATURE = re.compile(r"^<!-- mixedq model card ([0-9a-f]{16}) -->\r?\n?", re.MULTILINE)
_KL_START, _KL_END = "<!-- mixedq eval rewrites from here -->", "<!-- to here -->"
_KL_SECTION = re.compile(f"^{_KL_START}\r?$.*?^{_KL_END}", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class BaseModel:
    """The model that was quantized."""

    name: str
    """Its hub id, or its folder's name."""
    revision: str | None = None
    """A hub model's commit. A folder has none."""
    metadata: Mapping[str, str | list[str]] = field(default_factory=dict)
    """The fields of its own card that hold for the export too, such as the licence."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class CardFacts:
    """What a card says. Each `..._refuses` gives the layers that a loader refuses, with the reason."""

    base: BaseModel
    weights_by_scheme: Mapping[str, int]
    bits: float
    total_bytes: int
    rounding: str
    text: str | None = None
    """The calibration text's name, if any was used."""
    samples: str | None = None
    """How much of it, such as "64 x 512 tokens"."""
    plugin_refuses: Mapping[str, str] = field(default_factory=dict)
    stock_refuses: Mapping[str, str]
    transformers_refuses: Mapping[str, str]
    tensor_parallel_size: int = 1
    licence_files: Sequence[str] = ()
    serve_flags: Sequence[str] = ()
    """What `vllm serve` needs beside the plugin and the TP size, such as "--trust-remote-code"."""


def describe_base(files: ModelFiles) -> BaseModel:
    """Return the model's name, revision and licence. `companion_files` has fetched a hub model's card."""
    from huggingface_hub import RepoCard

    name, revision = (files.source, files.commit) if files.commit else _name_and_revision(files.folder)
    path, metadata, warnings = files.folder / README, {}, []
    try:
        text = _read(path).removeprefix("\ufeff") if path.is_file() else ""
        if text.lstrip().startswith("---"):
            fields = RepoCard(text).data
            metadata = {key: fields[key] for key in _INHERITED if _is_text(fields.get(key))}
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as failure:
        warnings.append(
            f"the licence could not be read from {printable(str(path))} ({cause_of(failure)}). "
            "Add it to the export's model card."
        )
    return BaseModel(name=name, revision=revision, metadata=metadata, warnings=warnings)


def render(facts: CardFacts) -> str:
    """Return the text of README.md."""
    from huggingface_hub import ModelCardData

    base = facts.base
    # The hub refuses a card whose `base_model` is not one of its ids.
    lineage = {"base_model": base.name, "base_model_relation": "quantized"} if base.revision else {}
    front_matter = ModelCardData(**{**base.metadata, **lineage, "tags": list(_TAGS)}).to_yaml()  # type: ignore[arg-type]
    not_measured = "Not measured. `mixedq eval FOLDER --base BASE_MODEL --update-card` measures it and writes it here."
    paragraphs = [
        f"---\n{front_matter}\n---",
        f"# {_code(_without_folders(base.name))}, quantized",
        "\n".join(_summary(facts)),
        "## The mix",
        "\n".join(_mix(facts.weights_by_scheme)),
        "`config.json` gives each layer's scheme, and `mixedq_recipe.yaml` is the recipe.",
        _kl_section(not_measured),
        "## Who loads it",
        "\n".join(_verdicts(facts)),
        "## Serving",
        "With `vllm-mixedq` installed, run this in the model's folder, or put its hub id in place of the dot:",
        f"```sh\n{_serve_command(facts)}\n```",
    ]
    text = "\n\n".join(paragraphs) + "\n\n"
    return f"{text}<!-- mixedq model card {_checksum(text)} -->\n"


def is_ours(path: Path) -> bool:
    """Return whether `path` is a card that `render` wrote, whatever was edited since."""
    return os.path.isfile(path) and os.access(path, os.R_OK) and _SIGNATURE.search(_read(path)) is not None


def is_unedited(path: Path) -> bool:
    """Return whether a card of ours holds nothing that the user wrote."""
    text = _read(path)
    return _SIGNATURE.findall(text) == [_checksum(_SIGNATURE.sub("", text))]


def require_card(folder: str | os.PathLike[str]) -> Path:
    """Return the card that `record_kl` would update, or raise. Call it before the evaluation, so that none is lost."""
    folder = Path(folder).expanduser()
    name, fix = printable(str(folder)), "Leave out --update-card"
    if not os.path.isdir(folder) or _SNAPSHOT.fullmatch(os.path.abspath(folder)):
        raise MixedqError(f"{name} is not a folder of your own, so its card cannot be updated. {fix}, or give a copy.")
    path = next((folder / card for card in NAMES if is_ours(folder / card)), None)
    if path is None:
        raise MixedqError(f"{name} has no model card that `mixedq quantize` wrote. {fix}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise MixedqError(f"{printable(str(path))} is larger than {format_bytes(MAX_FILE_BYTES, 0)}. {fix}.")
    lines = [line for line in _read(path).splitlines() if line in (_KL_START, _KL_END)]
    if lines not in ([], [_KL_START, _KL_END]):
        raise MixedqError(
            f"{printable(str(path))} must have the line `{_KL_START}` and then the line `{_KL_END}`, once each. "
            "Put them around its KL, or delete both."
        )
    if not os.access(path.resolve().parent, os.W_OK):
        raise MixedqError(f"cannot write {printable(str(path))}: its folder is read-only. {fix}.")
    return path


def record_kl(folder: str | os.PathLike[str], result: Evaluation, *, base: str | os.PathLike[str], text: str) -> Path:
    """Write `result` into the card in `folder`, in place of any earlier one, and return the card's path.

    `base` is the model that it was compared with, and `text` is the name of the text.
    """
    path = require_card(folder)
    base = os.path.expanduser(base)
    base_name = _name_and_revision(Path(base))[0] if os.path.isdir(base) else _without_folders(base)
    error = "" if result.kl_se is None else f" ± {result.kl_se:.2g}"
    section = _kl_section(
        f"Measured by `mixedq eval` against {_code(base_name)}, on {result.tokens:,} tokens of "
        f"{_code(_without_folders(text))}, with the schemes that {_code(result.target)} runs.\n\n"
        "| KL divergence, nats a token | Same top token | Perplexity | Base model's perplexity |\n"
        "|---:|---:|---:|---:|\n"
        f"| {result.kl:.4g}{error} | {result.top1:.1%} | {result.ppl:.4g} | {result.base_ppl:.4g} |"
    )
    card = _read(path)
    newline = "\r\n" if "\r\n" in card else "\n"
    section = section.replace("\n", newline)
    updated, count = _KL_SECTION.subn(lambda _: section, card)
    with output.replacing(path) as partial:
        partial.write_bytes(
            (updated if count else f"{card}{newline}{section}{newline}").encode(errors="surrogateescape")
        )
        partial.chmod(path.stat().st_mode)
    return path


def _summary(facts: CardFacts) -> Iterator[str]:
    base = facts.base
    revision = f"at revision {_code(base.revision)}" if base.revision else "from a local folder, with no revision"
    yield f"- **Base model:** {_code(_without_folders(base.name))}, {revision}"
    stated = base.metadata.get("license_name") or base.metadata.get("license") or []
    licence = ", ".join(map(_code, [stated] if isinstance(stated, str) else stated))
    licence = f"{licence}, as the base model's card states" if licence else "the base model's"
    files = f". See {', '.join(map(_code, facts.licence_files))}" if facts.licence_files else ""
    yield f"- **Licence:** {licence}{files or ('' if stated else ', which its files do not state')}"
    yield f"- **Size:** {format_bytes(facts.total_bytes)}, at {facts.bits:.3f} bits a quantizable weight"
    yield f"- **Rounding:** {_code(facts.rounding)}"
    amount = f"{printable(facts.samples)} of " if facts.samples else ""
    yield f"- **Calibration text:** {amount + _code(_without_folders(facts.text)) if facts.text else 'none'}"
    yield f"- **Format:** compressed-tensors, written by mixedq {__version__}"


def _mix(weights_by_scheme: Mapping[str, int]) -> Iterator[str]:
    yield "| Scheme | Share of the weights |\n|---|---:|"
    total = sum(weights_by_scheme.values()) or 1
    for scheme, count in sorted(weights_by_scheme.items(), key=lambda item: (-item[1], item[0])):
        cell, share = _code(scheme).replace("|", r"\|"), count / total
        yield f"| {cell} | {'under 0.1%' if share < 0.001 else f'{share:.1%}'} |"


def _verdicts(facts: CardFacts) -> Iterator[str]:
    for loader, refusals in (
        ("vLLM with the mixedq plugin", facts.plugin_refuses),
        (f"Stock vLLM, at a tensor-parallel size of {facts.tensor_parallel_size}", facts.stock_refuses),
        ("Transformers", facts.transformers_refuses),
    ):
        yield f"- **{loader}:** {'no' if refusals else 'yes'}"
        layers: dict[str, list[str]] = defaultdict(list)
        for name, reason in refusals.items():
            layers[reason].append(name)
        for reason, names in layers.items():
            which = "such as " if len(names) > _MAX_LAYERS_NAMED else ""
            which += ", ".join(map(_code, names[:_MAX_LAYERS_NAMED]))
            yield f"  - {counted(len(names), 'layer')} ({which}): {_escaped(reason)}"


def _serve_command(facts: CardFacts) -> str:
    parallel = [f"--tensor-parallel-size {facts.tensor_parallel_size}"] if facts.tensor_parallel_size > 1 else []
    return printable(" ".join(["vllm serve . --quantization mixedq", *parallel, *facts.serve_flags]))


def _kl_section(body: str) -> str:
    return f"{_KL_START}\n\n## Accuracy\n\n{body}\n\n{_KL_END}"


def _checksum(text: str) -> str:
    rest = _KL_SECTION.sub("", text).replace("\r\n", "\n")
    return hashlib.sha256(rest.encode(errors="surrogateescape")).hexdigest()[:16]


def _read(path: Path) -> str:
    """Return a card's text, such that it encodes back to the same bytes."""
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES).decode(errors="surrogateescape")


def _name_and_revision(folder: Path) -> tuple[str, str | None]:
    """Return a folder's name, or the hub id and the commit if it is a snapshot in the hub's cache."""
    path = os.path.abspath(folder)
    match = _SNAPSHOT.fullmatch(path)
    return (match[1].replace("--", "/"), match[2]) if match else (os.path.basename(path), None)


def _without_folders(name: str) -> str:
    """Return a name that tells nothing of the user's machine."""
    return Path(name).name if name.startswith(("/", "~", "../")) else name


def _is_text(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(item, str) and item.isprintable() for item in items)


def _code(text: str) -> str:
    """Return a Markdown code span, in which nothing is markup."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~$]", r"\\\g<0>", printable(text))
