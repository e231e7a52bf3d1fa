"""Score 2 bits inside a quantized model.

In the unquantized model, a layer's score takes the others as exact. A plan with 2 bits is far from that, and goes wrong
by it: the inputs have drifted, and the predictions are less sure. So such schemes are scored again with every layer
quantized, and each part keeps the worse of its two scores.
"""

import contextlib
from collections.abc import Iterator

from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.targets import CPU


@contextlib.contextmanager
def quantized(model: Model, *, is_for_gptq: bool) -> Iterator[None]:
    """Have the model load its layers with about the damage of a 3-bit plan, whatever the budget is."""
    # Rounding to nearest at 4 bits stands in for GPTQ at 3, which would take far longer than the scoring.
    recipe = load_recipe({"weight": "int4_g32_zp" if is_for_gptq else "int3_g32_zp", "activations": "none"})
    before, model.plans = model.plans, model.resolve(model.resolver(recipe, CPU))
    try:
        yield
    finally:
        model.plans = before


def restore_weights(model: Model, layer_idx: int) -> None:
    """Give a loaded layer the weights on disk again, since it is their rounding that is scored."""
    for matrix in (matrix for unit in model.units_in(layer_idx) for matrix in unit.matrices):
        matrix.weight = model.read(matrix, matrix.weight.device).to(matrix.weight.dtype)
