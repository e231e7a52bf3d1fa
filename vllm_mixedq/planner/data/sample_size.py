"""How many calibration samples each command takes, and how long they are. The CLI imports this, so no torch."""

from typing import NamedTuple

from vllm_mixedq.utils.spellings import one_value


class SampleSize(NamedTuple):
    num_samples: int
    seq_length: int
    """Tokens in each sample. Samples are cut from running text, so all have exactly this many."""

    def __str__(self) -> str:
        return f"{self.num_samples} x {self.seq_length} tokens"

    def overridden(
        self,
        *,
        num_calibration_samples: int | None,
        max_seq_length: int | None,
        windows: int | None,
        length: int | None,
    ) -> "SampleSize":
        """Return this default with the user's values, which may come under either name."""
        return SampleSize(
            one_value(self.num_samples, num_calibration_samples=num_calibration_samples, windows=windows),
            one_value(self.seq_length, max_seq_length=max_seq_length, length=length),
        )


DEFAULT_BLEND = 0.5
"""The share of the samples that are the model's own text, where `--blend` has no value."""

PLAN_SAMPLES = SampleSize(8, 256)
GPTQ_PLAN_SAMPLES = PLAN_SAMPLES._replace(num_samples=32)
QUANTIZE_SAMPLES = SampleSize(64, 256)
EVAL_SAMPLES = SampleSize(16, 512)


def deployment_samples(context: int) -> SampleSize:
    """Return the default of a plan that scores the KV cache, whose damage grows with the length of the text."""
    length = max(2, min(context, 2048))
    return SampleSize(4 if length > 512 else PLAN_SAMPLES.num_samples, length)
