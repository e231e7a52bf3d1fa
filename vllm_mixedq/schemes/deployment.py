"""Where and how a model is to be served: the card, the context, the users and the ranks."""

from dataclasses import dataclass

from vllm_mixedq.errors import MixedqError, quoted
from vllm_mixedq.schemes.cards import find_card, nearest_cards
from vllm_mixedq.schemes.targets import CPU, OTHER, Target, find_target, parse_target
from vllm_mixedq.utils.formatting import counted, format_bytes
from vllm_mixedq.utils.sizes import GIB, MIB, parse_size, size_text
from vllm_mixedq.utils.spellings import DEFAULT_TP_SIZE, one_value

# vLLM's own default wherever it cannot measure what is free.
DEFAULT_UTILIZATION = 0.92
MAX_USERS = 1 << 16
MAX_RANKS = 1 << 10

_FORMS = "Give a card's name, or a target and its memory, such as sm89:24GiB or cpu:8GiB."


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """`users` requests of `context` tokens at once, on `tp` cards that have `memory_bytes` each."""

    card: str
    target: Target
    memory_bytes: int
    context: int
    users: int = 1
    tp: int = DEFAULT_TP_SIZE
    expert_parallel: bool = False
    gpu_memory_utilization: float | None = None
    overhead_bytes: int | None = None
    """What activations, CUDA graphs and the runtime take together on one rank, if the user knows."""

    @property
    def utilization(self) -> float:
        return self.gpu_memory_utilization or (1.0 if self.target == CPU else DEFAULT_UTILIZATION)

    def flags(self) -> str:
        """Return the flags of `mixedq` that ask for this deployment."""
        card = find_card(self.card)
        words = [f"--gpu {card.flag_value if card else self.card} --context {self.context} --users {self.users}"]
        if self.tp > 1:
            words.append(f"--tp {self.tp}")
        if self.expert_parallel:
            words.append("--expert-parallel")
        if self.gpu_memory_utilization is not None:
            words.append(f"--gpu-memory-utilization {self.gpu_memory_utilization:g}")
        if self.overhead_bytes is not None:
            words.append(f"--overhead {size_text(self.overhead_bytes)}")
        return " ".join(words)

    def __str__(self) -> str:
        cards = f"{self.tp} x {self.card}" if self.tp > 1 else self.card
        experts = " with expert parallelism" if self.expert_parallel else ""
        return f"{counted(self.users, 'user')} at {self.context:,} tokens on {cards}{experts}"


def read_deployment(
    *,
    gpu: str | None = None,
    context: int | None = None,
    max_model_len: int | None = None,
    users: int | None = None,
    tp: int | None = None,
    expert_parallel: bool | None = None,
    gpu_memory_utilization: float | None = None,
    overhead: int | str | None = None,
) -> Deployment | None:
    """Return the deployment that the flags describe, or None if they describe none: `gpu` alone is only a target."""
    flags = {
        "--context": context,
        "--max-model-len": max_model_len,
        "--users": users,
        "--expert-parallel": expert_parallel or None,
        "--gpu-memory-utilization": gpu_memory_utilization,
        "--overhead": overhead,
    }
    given = [flag for flag, value in flags.items() if value is not None]
    if not given:
        return None
    if gpu is None:
        raise MixedqError(f"{given[0]} needs --gpu. {_FORMS}")
    card, target, memory = _read_gpu(gpu)
    if memory is None or target == OTHER:
        raise MixedqError(f"--gpu {quoted(gpu)} does not say which card's memory there is. {_FORMS}")
    if context is None and max_model_len is None:
        raise MixedqError(f"{given[0]} needs --context: the tokens of each request, prompt and answer together.")
    if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
        raise MixedqError(f"--gpu-memory-utilization is {gpu_memory_utilization}, and must be above 0 and at most 1.")
    overhead_bytes = parse_size(overhead) if isinstance(overhead, str) else overhead
    return Deployment(
        card=card,
        target=target,
        memory_bytes=memory,
        context=_count("--context", one_value(0, context=context, max_model_len=max_model_len)),
        users=_count("--users", 1 if users is None else users, most=MAX_USERS),
        tp=_count("--tp", DEFAULT_TP_SIZE if tp is None else tp, most=MAX_RANKS),
        expert_parallel=bool(expert_parallel),
        gpu_memory_utilization=gpu_memory_utilization,
        overhead_bytes=None if overhead_bytes is None else _count("--overhead", overhead_bytes, least=0),
    )


def read_target(*, gpu: str | None, target: str | None) -> Target | None:
    """Return the target that `--gpu` or `--target` names, if either was given. Two that differ are an error."""
    named = None if target is None else parse_target(target)
    if gpu is None:
        return named
    of_card = _read_gpu(gpu)[1]
    if named not in (None, of_card):
        raise MixedqError(f"--gpu {quoted(gpu)} is {of_card.name}, but --target is {quoted(target)}. Give only one.")
    return of_card


def _read_gpu(text: str) -> tuple[str, Target, int | None]:
    """Return the name, the target and the bytes of memory of a value of `--gpu`."""
    name, has_memory, size = str(text).partition(":")
    target = find_target(name)
    if target is None:
        nearest = nearest_cards(name)
        hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
        raise MixedqError(f"unknown card {quoted(name)}.{hint} {_FORMS}")
    if has_memory:
        if (memory := parse_size(size)) < MIB:
            raise MixedqError(f"--gpu {quoted(text)} has {format_bytes(memory, 2)} of memory. Add a unit, as in 24GiB.")
        return f"{target.name}:{''.join(size.split())}", target, memory
    card = find_card(name)
    return (card.name, target, int(card.gibibytes * GIB)) if card else (target.name, target, None)


def _count(flag: str, value: int, *, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, int) or value < least or (most is not None and value > most):
        limits = f"at least {least}" if most is None else f"from {least} to {most}"
        raise MixedqError(f"{flag} is {quoted(value)}, and must be a whole number, {limits}.")
    return value
