"""Quantize a model's decoder layers with llm-compressor's GPTQ, to symmetric integers in groups of 64."""

import dequantized
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = dequantized.parser_for(__doc__)
    parser.add_argument("--bits", type=int, required=True)
    parser.add_argument("--observer", default="imatrix_mse", help="how it chooses scales")
    options = parser.parse_args()
    samples = dequantized.read_samples(options.samples)
    network = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")
    scheme = {"num_bits": options.bits, "type": "int", "symmetric": True, "strategy": "group"}
    scheme |= {"group_size": dequantized.GROUP_SIZE, "observer": options.observer}
    oneshot(
        model=network,
        processor=AutoTokenizer.from_pretrained(options.model),
        recipe=GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": scheme}}, ignore=["lm_head"]),
        dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": samples.new_ones(samples.shape)}),
        num_calibration_samples=len(samples),
        max_seq_length=samples.shape[1],
    )
    linears = dequantized.decoder_linears(network)
    dequantized.write_checkpoint(
        options.model,
        options.output,
        {
            name: dequantized.codes_times_scales(one.weight, one.weight_scale, options.bits)
            for name, one in linears.items()
        },
        bits=options.bits + dequantized.SCALE_BITS / dequantized.GROUP_SIZE,
        versions=dequantized.versions_of("llmcompressor", "compressed-tensors", "transformers", "torch"),
        departures=[f"groups of {dequantized.GROUP_SIZE}", f"scales by its `{options.observer}` observer, not min-max"],
    )


if __name__ == "__main__":
    main()
