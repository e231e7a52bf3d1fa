"""Settings that have two names: the one that was released, and the one that vLLM or llm-compressor uses."""

from vllm_mixedq.errors import MixedqError

DEFAULT_TP_SIZE = 1


def one_value(default: int, **spellings: int | None) -> int:
    """Return the value given under any of a setting's names, or `default`. Different values are an error."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        flags = " and ".join(f"--{name.replace('_', '-')} {value}" for name, value in given.items())
        raise MixedqError(f"{flags} are two names for one setting, and they disagree. Give only one.")
    return next(iter(given.values()), default)


def tp_size(*, tensor_parallel_size: int | None, tp: int | None) -> int:
    """Return the tensor-parallel size that was given under either name."""
    return one_value(DEFAULT_TP_SIZE, tensor_parallel_size=tensor_parallel_size, tp=tp)
