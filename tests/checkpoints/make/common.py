"""The base model that every library quantizes, and the writer of a fixture's expected values."""

import json
import shutil
import sys
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
VOCAB = 64
Q, K, V, O_PROJ = (f"model.layers.0.self_attn.{x}_proj" for x in "qkvo")
GATE, UP, DOWN = (f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down"))
HEAD = "lm_head"
BODY = [Q, K, V, O_PROJ, GATE, UP, DOWN]
LINEARS = [*BODY, HEAD]


def base_model(family="llama", dtype=torch.bfloat16):
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=1,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        vocab_size=VOCAB,
        max_position_embeddings=128,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    rng = torch.Generator().manual_seed(0)

    def gains(*shape, span):
        return span ** (torch.rand(shape, generator=rng) - 0.5)

    for _, param in sorted(model.named_parameters()):
        if param.ndim == 1:
            # Uneven norms give the input channels an order for act-order to find.
            param.data.copy_(gains(len(param), span=3))
            continue
        rows, cols = param.shape
        # Uneven rows and columns make a scale read from the wrong place show.
        weight = torch.randn(rows, cols, generator=rng) * gains(rows, 1, span=4) * gains(1, cols, span=3)
        param.data.copy_(weight * (0.08 / weight.std()))
    return model


def calibration(rows=16, length=64):
    return torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(1))


def stand_in_tokenizer():
    """Some libraries insist on a tokenizer even when they are given token ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, unk_token="t3"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="t0", bos_token="t1", eos_token="t2", unk_token="t3"
    )


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def layer_tensors(folder, module):
    tensors = load_file(folder / "model.safetensors")
    prefix = module + "."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _scrub(value):
    if isinstance(value, dict):
        return {k: _scrub(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_scrub(v) for v in value]
    if isinstance(value, str) and (value.startswith(("/", "./")) or "://" in value):
        return ""
    return value


def finish(name, saved, family, dtype, weights, *, library, how, stored, inputs=None, column_scaled=False):
    """Copy the checkpoint in `saved` to its fixture folder and write what a reader must get from it.

    `weights` holds the library's dequantized [N, K] weights. Layers missing from `stored` or `inputs`
    are "none". `column_scaled` says that the library moved scales between norms and weights.
    """
    inputs = inputs or {}
    assert set(weights) == set(stored), (sorted(weights), sorted(stored))
    model = base_model(family, dtype).float()
    token_ids = torch.randint(VOCAB, (24,), generator=torch.Generator().manual_seed(2))

    @torch.no_grad()
    def logprobs():
        return model(token_ids[None]).logits[0].log_softmax(-1)

    before = logprobs()
    on_disk = load_file(saved / "model.safetensors")
    worst = 0.0
    for key, param in model.named_parameters():
        module = key.removesuffix(".weight")
        # Everything that is not quantized comes from the file, in case the library changed it.
        new = (weights[module] if module in weights else on_disk[key]).detach().float()
        assert new.shape == param.shape, (key, new.shape)
        error = ((new - param).norm() / param.norm()).item()
        assert column_scaled or error < (0.4 if module in weights else 0.01), (key, error)
        worst = max(worst, error)
        param.data.copy_(new)
    after = logprobs()
    drift = (after - before).abs().mean().item()
    assert drift < 0.6, drift

    folder = ROOT / name
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "expected").mkdir(parents=True)
    shutil.copyfile(saved / "model.safetensors", folder / "model.safetensors")
    for path in saved.glob("*.json"):
        if path.name == "config.json" or (path.name.endswith("config.json") and "quant" in path.name):
            text = json.dumps(_scrub(json.loads(path.read_text())), indent=2)
            (folder / path.name).write_text(text + "\n")
    values = {module: w.detach().float()[::16].contiguous() for module, w in weights.items()}
    save_file({"token_ids": token_ids, "logprobs": after, **values}, folder / "expected/values.st")
    (folder / "expected/values.st").chmod(0o644)
    facts = {
        "library": f"{library} {version(library)}",
        "how": how,
        "stored": {module: stored.get(module, "none") for module in LINEARS},
        "input": {module: inputs.get(module, "none") for module in LINEARS},
    }
    (folder / "expected/facts.json").write_text(json.dumps(facts, indent=2) + "\n")
    print(f"wrote {name}: worst weight error {worst:.3f}, mean logprob drift {drift:.3f}")


def body(scheme):
    return dict.fromkeys(BODY, scheme) if scheme else {}


def main(fixtures, make):
    """Write the fixtures named on the command line, or all of them."""
    for name in sys.argv[1:] or fixtures:
        torch.manual_seed(0)
        with scratch() as folder:
            make(name, folder, *fixtures[name])
