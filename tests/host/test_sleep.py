"""Sleep and wake-up, as RL trainers call them."""

import psutil
import pytest
import torch

from tests.support.architectures import write_architecture
from tests.support.engines import generate
from tests.support.mixedq import serve
from tests.support.models import random_token_ids
from vllm_mixedq.host.sleep import release

TOKEN_IDS = random_token_ids(40)


def answer(llm):
    return generate(llm, TOKEN_IDS, max_tokens=8, logprobs=0).outputs[0].cumulative_logprob


def holds_values(llm):
    """Whether the KV cache does, and whether the weights do."""

    def look(worker):
        groups = worker.model_runner.kv_caches, worker.get_model().parameters()
        return [any(tensor.ne(0).any() for tensor in tensors) for tensors in groups]

    return llm.collective_rpc(look)[0]


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3", "qwen3_next"])
def test_each_level_drops_its_part_and_wakes_to_the_same_answer(tmp_path, model_type):
    recipe = {"dynamic": {r"+:.*down_proj": "int4_g32_zp"}}
    with serve(write_architecture(tmp_path, model_type), recipe, enable_sleep_mode=True) as llm:
        before = answer(llm)
        assert holds_values(llm) == [True, True]
        llm.sleep(level=1)
        assert holds_values(llm) == [False, True]
        llm.wake_up()
        assert answer(llm) == before

        llm.sleep(level=2)
        assert holds_values(llm) == [False, False]
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(tags=["kv_cache"])
        assert answer(llm) == before


def test_release_frees_memory_and_spares_the_neighbours():
    tensors = [torch.ones(size, dtype=torch.uint8) for size in (0, 100, 5000, 64 << 20) for _ in range(3)]
    resident = psutil.Process().memory_info().rss
    release(tensors[1::3])
    assert resident - psutil.Process().memory_info().rss > 60 << 20
    assert not any(tensor.any() for tensor in tensors[1::3])
    assert all(tensor.all() for tensor in tensors[::3] + tensors[2::3])
