"""Any architecture runs a layer at a time as it does whole in Transformers."""

import pytest
import torch
import transformers

from tests.support.mixedq import edited_copy
from tests.support.models import VOCAB_SIZE, random_token_ids, randomize, write_model, write_tokenizer
from tests.support.popular import ARCHITECTURES, write_popular
from vllm_mixedq import CheckpointError, UnsupportedError, evaluate, plan, quantize
from vllm_mixedq.planner.model import forward, memory
from vllm_mixedq.planner.model.calls import LayerCalls, UntraceableError
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.scoring.gradients import GradientSweep

TOKENS = torch.tensor([random_token_ids(24, seed) for seed in range(4)])
UNUSUAL = {"llama4", "mistral3", "gemma3n_text", "gemma4", "glm_moe_dsa", "qwen3_vl_moe", "nemotron_h"}
SMALL = {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}


def write_class(folder, auto, model_type, **settings):
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **SMALL | settings))
    randomize(model)
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def whole(model):
    return type(model.network).from_pretrained(model.files.folder, dtype=torch.float32)


@torch.no_grad()
def assert_same_as_whole(model):
    hidden = forward.last_hidden_states(model, TOKENS, "")
    with model.loaded(None):
        logits = model.logits(hidden[-1])
    reference = whole(model)
    if model.has_head:
        expected = reference(input_ids=TOKENS).logits[-1]
    else:
        expected = reference.base_model(input_ids=TOKENS)[0][-1] @ reference.get_input_embeddings().weight.T
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in UNUSUAL else pytest.mark.exhaustive) for name in ARCHITECTURES]
)
def test_the_logits_are_transformers(tmp_path, monkeypatch, name):
    monkeypatch.setattr(forward, "TOKENS_PER_BATCH", 48)  # Batches must not see each other's state.
    assert_same_as_whole(Model(write_popular(tmp_path, name)))


@pytest.mark.parametrize("name", ["gemma4", "gemma3n_text"])
def test_gradients_pass_through_the_state_that_layers_share(tmp_path, name):
    model = Model(write_popular(tmp_path, name))
    with memory.Offloader(model, memory.Placement("full", "")) as offloader:
        sweep = GradientSweep(model, offloader, TOKENS, with_input_gradients=False)
        sweep.forward(len(model.layers))
        above, could_resume = sweep.gradient, []
        for layer_idx in reversed(range(len(model.layers))):
            sweep.backward(layer_idx)
            could_resume.append(sweep.can_resume)
    assert not could_resume[0] and could_resume[-1]
    reference, seen = whole(model), []
    layers = reference.get_decoder().layers
    layers[0].register_forward_pre_hook(
        lambda _, arguments: seen.append(arguments[0].clone()) or (seen[0], *arguments[1:])
    )
    layers[-1].register_forward_hook(lambda *arguments: seen.append(arguments[-1]))
    reference(input_ids=TOKENS, use_cache=False)
    axes = (1, 2) if name == "gemma3n_text" else (0, 1)
    (expected,) = torch.autograd.grad(seen[1], seen[0], above.movedim((0, 1), axes))
    assert (sweep.gradient.movedim((0, 1), axes) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("auto", "model_type", "settings"),
    [
        (transformers.AutoModelForSequenceClassification, "qwen3", {"num_labels": 1}),
        (transformers.AutoModel, "mistral", {}),
        (transformers.AutoModel, "bert", {}),
        # Transformers cuts this model's QKV apart as it loads, and joins the next one's convolutions.
        (transformers.AutoModel, "nomic_bert", {}),
        (transformers.AutoModelForCausalLM, "olmo_hybrid", {"layer_types": ["linear_attention", "full_attention"]}),
    ],
)
def test_models_with_no_head_or_with_rearranged_tensors(tmp_path, text, auto, model_type, settings):
    source = write_class(tmp_path / "source", auto, model_type, **settings)
    model, samples = Model(source), {"data": text, "windows": 4, "length": 32}
    assert model.has_head == (auto is transformers.AutoModelForCausalLM)
    assert_same_as_whole(model)
    planned = plan(source, bits=6, rounding="gptq", menu="int4_g32,int8_g32", measure=False, **samples)
    result = evaluate(quantize(source, planned.recipe, tmp_path / "out", **samples).folder, base=source, **samples)
    assert result.bits == pytest.approx(planned.bits) and 0 < result.kl < 0.05
    assert any("no output head" in warning for warning in result.warnings) != model.has_head


def test_a_model_with_no_head_cannot_write_its_own_text(tmp_path):
    with pytest.raises(UnsupportedError, match=r"no output head.*--data"):
        plan(write_class(tmp_path, transformers.AutoModel, "mistral"), bits=5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"num_hidden_layers": "2"}, "Check config.json"),
        ({"num_attention_heads": 0}, "Check config.json"),
        ({"vocab_size": 300}, r"has shape \[320, 128\], where the model has a 300 x 128"),
        ({"num_hidden_layers": 1}, "its config has only 1 layers"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused_before_any_work(tmp_path, setting, message):
    source = edited_copy(
        write_model(tmp_path / "sound", "llama"), tmp_path / "source", config=lambda c: c.update(setting)
    )
    with pytest.raises(CheckpointError, match=message):
        quantize(source, "int4_g32", tmp_path / "out")


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda layer, hidden, earlier: layer(hidden * 2), "changes its hidden states"),
        (lambda layer, hidden, earlier: layer(hidden, torch.stack(earlier)), "outputs of earlier layers"),
        (lambda layer, hidden, earlier: layer(layer(hidden)), "more than once"),
    ],
)
def test_what_cannot_be_replayed_is_refused(between, message):
    layers = [torch.nn.Identity(), torch.nn.Identity()]

    def network(input_ids, use_cache):
        states = [input_ids[..., None].float()]
        for layer in layers:
            states.append(between(layer, states[-1], states))
        return states[-1:]

    with pytest.raises(UntraceableError, match=message):
        LayerCalls(network, layers).start(TOKENS)
