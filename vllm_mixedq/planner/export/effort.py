"""What each `--effort` of GPTQ spends. The CLI imports this, so no torch."""

from typing import NamedTuple

from vllm_mixedq.errors import MixedqError, did_you_mean, quoted
from vllm_mixedq.planner.data.sample_size import QUANTIZE_SAMPLES, SampleSize


class Effort(NamedTuple):
    name: str
    num_samples: int
    """The default. More text gains more than anything below."""
    gradient_tokens: int
    """The most tokens that are backpropagated."""
    num_row_blocks: int
    """The turns in which a matrix's rows are rounded. With one, no row compensates for another."""
    num_candidates: int
    """The scales that are tried on each group inside GPTQ's loop."""
    descent_rounds: int

    @property
    def samples(self) -> SampleSize:
        return QUANTIZE_SAMPLES._replace(num_samples=self.num_samples)


FAST = Effort("fast", num_samples=64, gradient_tokens=4096, num_row_blocks=1, num_candidates=0, descent_rounds=0)
NORMAL = Effort("normal", num_samples=160, gradient_tokens=8192, num_row_blocks=6, num_candidates=12, descent_rounds=2)
BEST = Effort("best", num_samples=384, gradient_tokens=24576, num_row_blocks=16, num_candidates=16, descent_rounds=4)
EFFORTS = {effort.name: effort for effort in (FAST, NORMAL, BEST)}


def read_effort(name: str | None) -> Effort:
    if name is not None and name not in EFFORTS:
        raise MixedqError(
            f"unknown --effort {quoted(name)}.{did_you_mean(str(name), EFFORTS)} Use fast, normal or best."
        )
    return NORMAL if name is None else EFFORTS[name]
