"""The collectives that data-parallel experts need, and vLLM's CPU communicator lacks."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class HostCommunicator(CpuCommunicator):
    """Gloo wants one size from all ranks, while each rank here has `sizes[rank]` tokens."""

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return self._gather_uneven(input_, dim, sizes)
        return [self._gather_uneven(tensor, dim, sizes) for tensor in input_]

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        shares = total.chunk(self.world_size, dim) if sizes is None else total.split(sizes, dim)
        return shares[self.rank_in_group].contiguous()

    def _gather_uneven(self, share: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        share = share.movedim(dim, 0)
        sizes = sizes or [len(share)] * self.world_size
        padded = share.new_zeros(1, max(sizes), *share.shape[1:])
        padded[0, : len(share)] = share
        gathered = self.all_gather(padded, dim=0)
        return torch.cat([rows[:size] for rows, size in zip(gathered, sizes, strict=True)]).movedim(0, dim)
