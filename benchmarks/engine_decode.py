"""Does a recipe decode faster than the unquantized model, in the real engine?

Both engines live in one process and take turns, each generating the same number of tokens for one request.
"""

import argparse
import functools
import os
from pathlib import Path

from common import SMOLLM2, median_seconds, save

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", MIXEDQ_HOST="on", VLLM_NO_USAGE_STATS="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def main() -> None:
    from vllm import LLM, SamplingParams

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--recipe", default="fp8_block")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    engines = {
        "unquantized": LLM(arguments.model, max_model_len=512),
        "mixedq": LLM(
            arguments.model, max_model_len=512, quantization="mixedq", hf_overrides={"mixedq": arguments.recipe}
        ),
    }
    sampling = SamplingParams(temperature=0, max_tokens=arguments.tokens, ignore_eos=True)
    candidates = {
        name: functools.partial(llm.generate, "Once", sampling, use_tqdm=False) for name, llm in engines.items()
    }
    seconds = median_seconds(candidates, arguments.rounds)
    result = {f"{name}_tokens_per_s": round(arguments.tokens / taken, 1) for name, taken in seconds.items()}
    result["speedup"] = round(seconds["unquantized"] / seconds["mixedq"], 2)
    print(result)
    save(arguments.save, result, model=arguments.model, recipe=arguments.recipe)


if __name__ == "__main__":
    main()
