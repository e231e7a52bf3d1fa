"""An image gives in the engine what it gives in Transformers, with the same rounded weights."""

import pytest
import torch
from PIL import Image
from transformers import Qwen2VLForConditionalGeneration, Qwen2VLImageProcessor
from vllm import SamplingParams

from tests.support.architectures import FP8_CHANNEL, HALF_TOLERANCE, round_to_fp8, write_vision_model
from tests.support.mixedq import serve
from vllm_mixedq.host import refusals


@torch.no_grad()
def reference_logprobs(folder, token_ids, image, ignored):
    model = Qwen2VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([token_ids])
    inputs = Qwen2VLImageProcessor()([image], return_tensors="pt")
    kinds = (ids == model.config.image_token_id).int()
    logits = round_to_fp8(model, ignored)(ids, mm_token_type_ids=kinds, **inputs).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize("is_tower_named", [False, True])
def test_the_tower_is_quantized_only_by_name(tmp_path, monkeypatch, is_tower_named):
    # The host refuses images, since it cannot run every model's tower. It can run this one.
    monkeypatch.setattr(refusals, "check_request", lambda *_: None)
    folder = write_vision_model(tmp_path)
    pixels = torch.randint(256, (112, 140, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    image = Image.fromarray(pixels.numpy())
    recipe = FP8_CHANNEL | {"dynamic": {"+:.*visual": {}} if is_tower_named else {}}
    options = {"dtype": "float16", "skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    request = {"prompt": "<|vision_start|><|image_pad|>What is in this picture?", "multi_modal_data": {"image": image}}
    with serve(folder, recipe, **options) as llm:
        (output,) = llm.generate(request, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    ids = output.prompt_token_ids
    actual = torch.tensor(
        [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    )
    errors = [(actual - reference_logprobs(folder, ids, image, kept)).abs().mean() for kept in (["visual"], [])]
    assert errors[is_tower_named] < HALF_TOLERANCE < errors[not is_tower_named] / 2
