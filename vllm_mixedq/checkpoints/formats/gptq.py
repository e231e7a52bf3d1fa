"""GPTQ, as AutoGPTQ and GPTQModel write it, and AWQ."""

from collections.abc import Iterable

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.formats.base import (
    UNQUANTIZED,
    Claim,
    DynamicRules,
    Reader,
    Stored,
    UnrepresentableError,
    or_stock,
    read_exclusions,
    transposed_storage,
)
from vllm_mixedq.checkpoints.storage import Packing, Storage
from vllm_mixedq.documents.patterns import NameSet
from vllm_mixedq.documents.values import Value


class GptqReader(Reader):
    """GPTQ's config. The first `dynamic` rule that matches decides, whatever its sign."""

    _name = "gptq"

    def __init__(self, config: Value, model_config: Value) -> None:
        self._config = config
        # Stock vLLM reads none of these keys, and would serve such a checkpoint wrongly.
        config["pack_dtype"].one_of(("int32", "torch.int32"), "int32")
        for key in ("rotation", "adapter"):
            if config[key].data:
                raise config[key].error(f"checkpoints with a {key} are not supported. Use one without it.")
        self._default = self._stored(config)
        self._dynamic = DynamicRules(config["dynamic"])
        self._overridden = [None if sign == "-" else self._stored(rule) for sign, rule in self._dynamic.rules]
        self._excluded = read_exclusions(config)
        self._takes_head = config["lm_head"].flag()
        listed = [name for group in config["modules_in_block_to_quantize"].items() for name in group.items()]
        self._allowed = NameSet() if listed else None
        for name in listed:
            assert self._allowed is not None
            self._allowed.add_entry(0, name.text(), name.where, name.error_type)

    def _stored(self, overrides: Value) -> Stored:
        return or_stock(self._name, lambda: self._storage(overrides))

    def _storage(self, overrides: Value) -> Storage | None:
        def setting(key: str) -> Value:
            return overrides[key] or self._config[key]

        if setting("bits").integer() == 16:
            return None
        if setting("is_marlin_format").flag():
            raise setting("is_marlin_format").error("Marlin's packing is not supported. Use the plain GPTQ files.")
        layout = (setting("checkpoint_format") or setting("format")).one_of(("gptq", "gptq_v2"), "gptq")
        if setting("bits").integer() in (5, 6, 7):
            raise UnrepresentableError("it has 5- to 7-bit integers, which GPTQ's writers pack in different ways")
        return transposed_storage(
            Packing.GPTQ,
            setting("bits"),
            setting("group_size"),
            zero_point=not setting("sym").flag(True),
            zeros_minus_one=layout == "gptq",
            act_order=setting("desc_act").flag(),
        )

    def claim(self, names: tuple[str, ...]) -> Claim:
        is_head = roles.is_head(*names)
        if (is_head and not self._takes_head) or self._excluded.find(names):
            return UNQUANTIZED
        if matching := self._dynamic.matching(names):
            # GPTQModel tries `-:` rules first, where vLLM keeps the order written: the tensors settle that.
            # And a rule only adjusts layers that GPTQModel takes anyway, so it proves nothing of the others.
            is_disputed = any(self._overridden[number] is None for number in matching)
            holds_without_tensors = not is_disputed and (is_head or not roles.is_usually_16_bit(*names))
            return Claim(self._overridden[matching[0]], holds_without_tensors=holds_without_tensors)
        if self._allowed is not None and not is_head and not self._allowed.find(names):
            return UNQUANTIZED
        return Claim(self._default, holds_without_tensors=is_head)

    def mentioned(self) -> Iterable[Stored]:
        return self._default, *self._overridden


class AwqReader(GptqReader):
    """AWQ's config, whose layers are matched as GPTQ's are."""

    _name = "awq"

    def _storage(self, overrides: Value) -> Storage | None:
        def setting(*keys: str) -> Value:
            values = [source[key] for source in (overrides, self._config) for key in keys]
            return next(filter(None, values), self._config[keys[0]])

        setting("version", "checkpoint_format", "format").one_of(("gemm",), "gemm")
        return transposed_storage(
            Packing.AWQ,
            setting("bits", "w_bit"),
            setting("group_size", "q_group_size"),
            zero_point=setting("zero_point").flag(True),
            zeros_minus_one=False,
            act_order=False,
        )
