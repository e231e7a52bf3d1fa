"""How workers' reports add up. `test_real_model.py` reads the gauges of a real server."""

from prometheus_client import REGISTRY

from vllm_mixedq.engine import metrics
from vllm_mixedq.recipes.parsing import load_recipe


def layer(*kernels, num_bytes, has_fallback=False):
    return metrics.LayerFacts(kernels=list(kernels), has_fallback=has_fallback, num_weights=100, num_bytes=num_bytes)


def test_pipeline_stages_add_up_and_tensor_parallel_ranks_do_not():
    first = {"layers.0": layer("marlin", "triton", num_bytes=50, has_fallback=True)}
    second = {"layers.1": layer("marlin", num_bytes=100)}
    labels = {"model_name": "two stages of two ranks", "recipe_hash": "0"}
    metrics._set_layer_gauges([first, first, second, second], labels)
    assert REGISTRY.get_sample_value("mixedq:kernel_layers", labels | {"kernel": "marlin"}) == 2
    assert REGISTRY.get_sample_value("mixedq:kernel_layers", labels | {"kernel": "triton"}) == 1
    assert REGISTRY.get_sample_value("mixedq:fallback_layers", labels) == 1
    assert REGISTRY.get_sample_value("mixedq:bits_per_weight", labels) == 6


def test_bits_are_left_out_when_a_layers_size_is_unknown():
    labels = {"model_name": "partly in a format of stock's", "recipe_hash": "0"}
    metrics._set_layer_gauges([{"a": layer("stock", num_bytes=None), "b": layer("triton", num_bytes=50)}], labels)
    assert REGISTRY.get_sample_value("mixedq:kernel_layers", labels | {"kernel": "stock"}) == 1
    assert REGISTRY.get_sample_value("mixedq:bits_per_weight", labels) is None


def test_the_hash_follows_what_a_recipe_says_and_not_how_it_is_written(tmp_path):
    (tmp_path / "recipe.yaml").write_text("# A comment.\nweight: INT4_G32\n")
    recipes = [tmp_path / "recipe.yaml", "int4_g32", "int4_g64", {"weight": "int4_g32", "ignore": ["layers.0"]}]
    hashes = [metrics.recipe_hash(load_recipe(recipe)) for recipe in recipes]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3
