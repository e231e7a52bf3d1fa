"""Quantize a model's decoder layers with AutoRound, to symmetric integers in groups of 64."""

import dequantized
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

DEFAULT_BATCH_SIZE = 8


def main() -> None:
    parser = dequantized.parser_for(__doc__)
    parser.add_argument("--bits", type=int, required=True)
    parser.add_argument("--batch-size", type=int, default=DEFAULT_BATCH_SIZE)
    options = parser.parse_args()
    samples = dequantized.read_samples(options.samples)
    network, _ = AutoRound(
        AutoModelForCausalLM.from_pretrained(options.model, dtype="auto"),
        AutoTokenizer.from_pretrained(options.model),
        scheme=f"W{options.bits}A16",
        group_size=dequantized.GROUP_SIZE,
        dataset=list(samples.split(1)),
        nsamples=len(samples),
        seqlen=samples.shape[1],
        batch_size=options.batch_size,
        device_map="cpu",
        # Otherwise it moves each finished layer out of the model that it returns.
        low_cpu_mem_usage=False,
    ).quantize()
    departures = [f"groups of {dequantized.GROUP_SIZE}", f"samples of {samples.shape[1]} tokens, not 2,048"]
    if options.batch_size != DEFAULT_BATCH_SIZE:
        departures.append(f"batches of {options.batch_size}, not {DEFAULT_BATCH_SIZE}")
    linears = dequantized.decoder_linears(network)
    dequantized.write_checkpoint(
        options.model,
        options.output,
        {name: dequantized.codes_times_scales(one.weight, one.scale, options.bits) for name, one in linears.items()},
        bits=options.bits + dequantized.SCALE_BITS / dequantized.GROUP_SIZE,
        versions=dequantized.versions_of("auto-round", "transformers", "torch"),
        departures=departures,
    )


if __name__ == "__main__":
    main()
