"""Hold an export to each of its loaders by really loading it."""

import traceback

import torch
from transformers import AutoConfig

from tests.support.engines import prompt_logprobs
from tests.support.mixedq import serve
from tests.support.models import random_token_ids
from tests.support.popular import auto_class
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.targets import CPU

# Transformers decodes experts in bfloat16. Rounding to 4 bits moves these models' logits by 0.1 or more.
_LOGITS_TOLERANCE = {torch.float32: 0.03, torch.bfloat16: 0.08}
_REFUSE_FLOAT16 = ("gemma2", "gemma3", "glm4")
SERVED_TOLERANCE = 0.015
"""For `served_error`, in either 16-bit type."""


@torch.no_grad()
def planner_logits(folder, token_ids):
    """The logits of a checkpoint as `mixedq eval` computes them, with 16-bit activations."""
    model = Model(folder)
    model.plans = model.resolve(model.resolver(load_recipe({"weight": "stored", "input": "none"}), CPU))
    model.load_all()
    return model.network(input_ids=torch.tensor([token_ids])).logits[0]


@torch.no_grad()
def why_transformers_fails(folder):
    """Return what went wrong, or None if Transformers makes up no weight and has the planner's logits."""
    token_ids = random_token_ids(48)
    expected = planner_logits(folder, token_ids)
    try:
        config = AutoConfig.from_pretrained(folder)
        # It decodes types with byte scales into bfloat16, whatever the model's type is.
        dtype = torch.bfloat16 if "scale_dtype" in str(config.quantization_config) else torch.float32
        model, report = auto_class(config).from_pretrained(folder, dtype=dtype, output_loading_info=True)
        if report["missing_keys"]:
            return f"it makes up {sorted(report['missing_keys'])[:3]}"
        model(input_ids=torch.tensor([token_ids]))
        for module in model.modules():
            module.quantization_enabled = False  # of activations, whose rounding would drown any other difference
        logits = model(input_ids=torch.tensor([token_ids])).logits[0]
    except Exception:  # each model and format fails in its own way
        return traceback.format_exc()
    # The median, since a rounding error can send a token to another expert.
    error = ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median().item()
    return None if error < _LOGITS_TOLERANCE[dtype] else f"its logits are off by {error:.2g}"


def served_logprobs(folder, samples, recipe=None, **arguments):
    """Return the plugin's logprob of each token but the first of each sample, from the real engine."""
    model_type = AutoConfig.from_pretrained(folder).model_type
    settings = {"dtype": "bfloat16" if model_type in _REFUSE_FLOAT16 else "float16"}
    settings |= {"language_model_only": True, "enforce_eager": True, "max_model_len": 256}
    with serve(folder, recipe, **settings | arguments) as llm:
        return torch.stack([prompt_logprobs(llm, sample) for sample in samples])


def served_error(folder, **arguments):
    """Return the median gap between the engine's logprobs and the planner's, with 16-bit activations."""
    token_ids = random_token_ids(48)
    expected = planner_logits(folder, token_ids).log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]]
    served = served_logprobs(folder, [token_ids], {"weight": "stored", "input": "none"}, **arguments)[0]
    return (served - expected).abs().median().item()
