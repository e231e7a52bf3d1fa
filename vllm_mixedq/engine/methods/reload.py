"""Track the reload of a model's weights, so that a mix of old and new weights is never served."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from vllm.model_executor.model_loader.reload import weight_update_active

from vllm_mixedq.errors import CheckpointError

if TYPE_CHECKING:
    from vllm_mixedq.engine.methods.base import QuantizedMethod


class ReloadTracker:
    """The state of one model's reload: the tensors received, the layers still waiting, and any failure."""

    def __init__(self, methods: Sequence["QuantizedMethod"]) -> None:
        self.failure: str | None = None
        """Why the last reload failed, until one succeeds."""
        self._methods = methods
        self._received: set[Hashable] | None = None
        self._waiting: dict[QuantizedMethod, None] = {}
        self._will_be_finished = False

    def require_whole(self) -> None:
        """Raise if a reload has failed or is still under way."""
        if self._received is not None or self.failure:
            cause = f"failed: {self.failure}" if self.failure else "did not end."
            raise CheckpointError(
                f"the model holds a mix of old and new weights, because their reload {cause} "
                "Reload all of them before the next request."
            )

    def note_16_bit_tensor(self) -> None:
        """Note that a reload has begun, when its first tensor goes to a layer that is not quantized."""
        if self._received is None and self._methods and weight_update_active():
            self._begin()

    @contextlib.contextmanager
    def receiving(self, tensor_key: Hashable) -> Iterator[None]:
        """Note one tensor of a reload, and any failure while it is loaded."""
        # Nothing tells us when a reload fails elsewhere. A tensor that comes again shows that it is being retried.
        if self._received is None or tensor_key in self._received:
            self._begin()
        assert self._received is not None
        self._received.add(tensor_key)
        with self._noting_failure():
            yield

    def note_whole(self, method: "QuantizedMethod") -> None:
        """Note that a layer has all of its new weights."""
        del self._waiting[method]
        method.set_weight_dtype(is_loading=False)
        # Some trainers call the model's `load_weights` themselves, and then nothing marks the end.
        if not self._waiting and not self._will_be_finished:
            self.finish()

    def finish(self) -> None:
        """End a reload, or raise an error that names a tensor that it left out."""
        if self._received is not None:
            with self._noting_failure():
                for method in self._waiting:
                    method.refuse_missing_tensor()
            self._received = self.failure = None

    def _begin(self) -> None:
        self._received, self._will_be_finished = set(), weight_update_active()
        self._waiting = dict.fromkeys(
            method for method in self._methods if method.is_installed and method.layer is not None
        )
        for method in self._waiting:
            method.expect_tensors()
            method.set_weight_dtype(is_loading=True)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self._received, self.failure = None, str(failure)
            raise
