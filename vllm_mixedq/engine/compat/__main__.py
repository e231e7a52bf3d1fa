"""Check the plugin's use of vLLM against a release, without installing or importing that release."""

import argparse
import sys
from pathlib import Path

from vllm_mixedq.engine.compat.checker.sources import Sources
from vllm_mixedq.engine.compat.checker.uses import find_problems
from vllm_mixedq.errors import MixedqError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m vllm_mixedq.engine.compat", description=__doc__)
    parser.add_argument("vllm", nargs="?", type=Path, help="a wheel, or a folder that holds vllm/ (default: installed)")
    try:
        sources = Sources(parser.parse_args(arguments).vllm)
    except MixedqError as mistake:
        parser.error(str(mistake))
    problems = find_problems(sources)
    print(*problems, f"Problems with vLLM {sources.version}: {len(problems) or 'none'}", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
