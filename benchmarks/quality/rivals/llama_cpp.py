"""Quantize a SmolLM model with llama.cpp's own programs.

With no --type, write the model as GGUF and its importance matrix into the folder `output`. With --type, quantize
the pair in the folder --prepared, and read the result back.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import dequantized
import gguf
import torch
from torch import Tensor
from transformers import AutoTokenizer


def gguf_names(config: dict, tensors: dict[str, Tensor]) -> dict[str, str]:
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return {name: table.get_name(name, try_suffixes=(".weight",)) for name in tensors}


def row_order(config: dict, name: str, num_rows: int) -> Tensor:
    """Return the Transformers row that each GGUF row holds. llama.cpp's RoPE pairs neighbours, and not halves."""
    rows = torch.arange(num_rows)
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return rows
    return rows.view(-1, 2, config["hidden_size"] // config["num_attention_heads"] // 2).mT.flatten()


def add_tokenizer(writer: gguf.GGUFWriter, model: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    added = tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)


def write_gguf(model: Path, config: dict, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, model)
    tensors = dequantized.read_tensors(model)
    for name, gguf_name in gguf_names(config, tensors).items():
        tensor = tensors[name][row_order(config, name, len(tensors[name]))]
        writer.add_tensor(gguf_name, (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepare(options: argparse.Namespace, config: dict) -> None:
    """Write `model.gguf` and `imatrix.gguf`. llama-imatrix takes only text, so it gets the samples decoded."""
    folder, samples = options.output, dequantized.read_samples(options.samples)
    folder.mkdir(exist_ok=True)
    write_gguf(options.model, config, folder / "model.gguf")
    (folder / "samples.txt").write_text("".join(AutoTokenizer.from_pretrained(options.model).batch_decode(samples)))
    command = [options.programs / "llama-imatrix", "-m", folder / "model.gguf", "-f", folder / "samples.txt"]
    command += ["-o", folder / "imatrix.gguf", "-c", str(samples.shape[1]), "-t", str(torch.get_num_threads())]
    subprocess.run([*command, "--no-ppl", "--no-escape", "--parse-special"], check=True)


def quantize(options: argparse.Namespace, config: dict) -> None:
    imatrix = options.prepared / "imatrix.gguf"
    tensors = dequantized.read_tensors(options.model)
    names = {gguf_name: name for name, gguf_name in gguf_names(config, tensors).items()}
    with tempfile.TemporaryDirectory(dir=options.prepared) as folder:
        command = [options.programs / "llama-quantize", "--imatrix", imatrix, "--token-embedding-type", "f16"]
        command += ["--leave-output-tensor", options.prepared / "model.gguf", f"{folder}/out.gguf", options.type]
        subprocess.run([*command, str(torch.get_num_threads())], check=True)
        stored = gguf.GGUFReader(f"{folder}/out.gguf").tensors
        linears = [one for one in stored if one.name.startswith("blk.") and len(one.shape) == 2]
        weights = {}
        for one in linears:
            name, values = names[one.name], torch.tensor(gguf.dequantize(one.data, one.tensor_type))
            weights[name] = values[row_order(config, name, len(values)).argsort()]
    banner = subprocess.run([options.programs / "llama-imatrix", "--version"], capture_output=True, text=True).stderr
    num_chunks = gguf.GGUFReader(imatrix).get_field("imatrix.chunk_count").contents()
    dequantized.write_checkpoint(
        options.model,
        options.output,
        weights,
        bits=8 * sum(one.n_bytes for one in linears) / sum(int(one.n_elements) for one in linears),
        types=Counter(one.tensor_type.name for one in linears),
        versions={"llama.cpp": re.findall(r"version: (.*)", banner)[0], **dequantized.versions_of("gguf")},
        departures=[
            "a 16-bit embedding and head",
            f"an importance matrix from {num_chunks} chunks of the samples' length, not of 512 tokens",
            "judged with float32 activations, which its kernels round to 8 bits",
        ],
    )


def main() -> None:
    parser = dequantized.parser_for(__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-imatrix and llama-quantize")
    parser.add_argument("--type", help="such as IQ4_XS")
    parser.add_argument("--prepared", type=Path)
    options = parser.parse_args()
    config = json.loads((options.model / "config.json").read_text())
    if (config["model_type"], config["vocab_size"], config.get("rope_scaling")) != ("llama", 49152, None):
        raise SystemExit("Only SmolLM's architecture and tokenizer are converted to GGUF. Leave out llama.cpp's rows.")
    (quantize if options.type else prepare)(options, config)


if __name__ == "__main__":
    main()
