"""Which layers are handed to stock vLLM's own quantization method, as far as that is known with no GPU."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm_mixedq.errors import UnsupportedError, printable
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.kernel_support import STOCK_KERNELS, STOCK_METHOD, Machine
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_BLOCK, WeightScheme
from vllm_mixedq.schemes.targets import CPU, Target
from vllm_mixedq.schemes.vllm_kernels import adapted_kernel, stock_choice
from vllm_mixedq.utils.formatting import counted

NO_KERNELS = "mixedq has no kernels for this device"

_FIRST_BLACKWELL_SM = 100


def has_stock_methods(machine: Machine) -> bool:
    """Say whether stock vLLM's quantization methods run here. They need its engine, and an accelerator."""
    return machine.has_stock_kernels and machine.device != CPU


def can_hand_over(plans: Sequence[LayerPlan], machine: Machine) -> bool:
    """Say whether stock's method can take a linear layer's plan, or both plans of a layer of experts.

    Its methods load one scheme for a layer, as it is stored.
    """
    shards = [shard for plan in plans for shard in plan.shards]
    if all(shard.stock_only for shard in shards):
        return True
    # Stock's method would not know that the user has turned one of its kernels off by our name for it.
    if not has_stock_methods(machine) or not machine.missing.keys().isdisjoint(STOCK_KERNELS):
        return False
    return all(shard.is_left_as_stored for shard in shards) and len({shard.likeness for shard in shards}) == 1


def why_handed_over(plan: LayerPlan, machine: Machine, model_reason: str | None) -> str | None:
    """Return why the layer goes to stock's method, if it does. `model_reason` holds for all of a model's layers."""
    first, stock_only_shard = plan.shards[0], next((shard for shard in plan.shards if shard.stock_only), None)
    if not can_hand_over([plan], machine):
        if stock_only_shard is None:
            return None
        raise UnsupportedError(
            f"vLLM fuses {printable(plan.layer.name)}, but only its own method can load "
            f"{printable(stock_only_shard.shard.name)}, and that method takes one scheme for the whole layer. "
            "Use a checkpoint that stores the layer's shards alike."
        )
    if first.stock_only:
        return first.stock_only.reason
    if not machine.device.sm:
        return NO_KERNELS
    choice = first.gemm and stock_choice(first.gemm, machine.device)
    if not choice:
        return model_reason
    return None if choice.why_declined else model_reason or choice.why_not_adapted


def kernels_given_up(plans: Iterable[LayerPlan], machine: Machine) -> list[str]:
    """Return a line for each reason why layers lose the kernel that stock vLLM has, with what would bring it back."""
    if not has_stock_methods(machine):
        return []
    reasons = ({_why_given_up(part[0], machine.device) for part in plan.parts()} for plan in plans if not plan.own)
    counts = Counter(reason for its_reasons in reasons for reason in its_reasons if reason)
    return [f"not stock's kernel in {counted(count, 'layer')}: {reason}" for reason, count in counts.items()]


def _why_given_up(shard: ShardPlan, device: Target) -> str | None:
    gemm = shard.gemm
    if gemm is None or gemm.is_looked_up:
        return None
    if (choice := stock_choice(gemm, device)) and choice.why_declined and not shard.pinned_kernel:
        return choice.why_declined
    if shard.pinned_kernel in STOCK_KERNELS or (adapted_kernel(gemm, device) and not shard.pinned_kernel):
        return None
    if shard.pinned_kernel:
        return f"the recipe pins `kernel: {shard.pinned_kernel}`; `kernel: auto` brings it back" if choice else None
    if not gemm.allows_16_bit_input and stock_choice(gemm._replace(input=None), device):
        return f"vLLM has none for this weight with input {name_of(gemm.input)}; `input: auto` brings it back"
    if shard.stored and not shard.is_as_stored:
        return f"vLLM has none for {name_of(gemm.weight)}; `weight: stored` brings it back"
    return None


def deep_gemm_rounds_again(weight: WeightScheme | None, target: Target) -> bool:
    """Say whether DeepGEMM can run this weight only after rounding it to power-of-two scales."""
    is_block_fp8 = weight is not None and (weight.element, weight.block) == (E4M3, FP8_BLOCK.block)
    return is_block_fp8 and weight is not None and weight.scale is not Scale.UE8M0 and target.sm >= _FIRST_BLACKWELL_SM


def handed_over(plan: LayerPlan, reason: str) -> LayerPlan:
    """Return the layer's plan under stock's method. It keeps our own plan, in case stock refuses the layer."""
    own, line = plan.own or plan, f"stock vLLM's own method runs it, since {reason}"
    shards = tuple(replace(shard, kernel=STOCK_METHOD, reasons=(*shard.reasons, line)) for shard in own.shards)
    return replace(own, shards=shards, why_stock=reason, own=own)
