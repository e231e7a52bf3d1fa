"""`mixedq tune`: find a model's layer shapes, and the kernels that the engine would autotune on them."""

import os
from typing import TYPE_CHECKING

from vllm_mixedq.checkpoints.model_files import open_checkpoint
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.resolver import Resolver

if TYPE_CHECKING:
    from vllm_mixedq.kernels.autotune.tuning import Tuner


def tuner_for(
    model: str, recipe: RecipeSource, tp: int, trust_remote_code: bool, revision: str | None = None
) -> "Tuner":
    """Return the `Tuner` for a model under a recipe, on this machine. No weights are read."""
    if tp < 1:
        raise MixedqError(f"the TP size is {tp}, and must be at least 1.")
    loaded, model = load_recipe(recipe), os.path.expanduser(model)
    checkpoint = open_checkpoint(model, fetch_headers=True, revision=revision)
    # Imported now, so that a mistake above is reported without waiting for vLLM.
    from vllm_mixedq.engine.kernels.selector import local_target, local_torch_device
    from vllm_mixedq.engine.tools.meta_model import MetaModel
    from vllm_mixedq.kernels.autotune.mixed_case import MixedCase
    from vllm_mixedq.kernels.autotune.tuning import Tuner

    resolver = Resolver(loaded, checkpoint, machine_for(local_target(), loaded.target, in_engine=True))
    build = MetaModel(model, resolver, tp=tp, revision=revision, trust_remote_code=trust_remote_code).build
    requests = dict.fromkeys(one.request for method in build.methods for one in method.expected_cases())
    listed = {case: build.kernels.candidates(case, pin) for case, pin in requests if not isinstance(case, MixedCase)}
    to_tune = {case: candidates for case, candidates in listed.items() if candidates}
    launches = {
        case: build.kernels.one_launch_candidates(case, pin) for case, pin in requests if isinstance(case, MixedCase)
    }
    mixes = {case: candidates for case, candidates in launches.items() if candidates}
    return Tuner(to_tune, local_torch_device(), build.kernels.isolate, mixes)
