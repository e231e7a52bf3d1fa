"""`mixedq tune`: find a model's layer shapes, and the kernels that the engine would race on them."""

import os
from typing import TYPE_CHECKING

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.recipes.model_files import open_checkpoint
from vllm_mixedq.recipes.parsing import RecipeSource, load_recipe
from vllm_mixedq.recipes.resolver import Resolver

if TYPE_CHECKING:
    from vllm_mixedq.kernels.race.tuning import Tuner


def tuner_for(model: str, recipe: RecipeSource, tp: int, trust_remote_code: bool) -> "Tuner":
    if tp < 1:
        raise MixedqError(f"the TP size is {tp}, and must be at least 1.")
    loaded, model = load_recipe(recipe), os.path.expanduser(model)
    checkpoint = open_checkpoint(model, fetch_headers=True)
    # Imported now, so that a mistake above is reported without waiting for vLLM.
    from vllm_mixedq.engine.kernel_choice import local_target, local_torch_device
    from vllm_mixedq.engine.meta_model import plan_model
    from vllm_mixedq.kernels.race.tuning import Tuner

    resolver = Resolver(loaded, checkpoint, machine_for(local_target(), loaded.target, in_engine=True))
    _, build = plan_model(model, resolver, tp, trust_remote_code)
    requests = dict.fromkeys((one.case, one.pinned_kernel) for m in build.methods for one in m.expected_cases())
    listed = {case: build.kernels.candidates(case, pinned) for case, pinned in requests}
    racing = {case: candidates for case, candidates in listed.items() if candidates}
    return Tuner(racing, local_torch_device(), build.kernels.isolate)
