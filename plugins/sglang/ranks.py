"""The schedulers of one replica. SGLang runs one for each rank, with equal trees, and they call us in step."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """Each call waits until every rank has made it."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.size: int = dist.get_world_size(group) if group else 1
        self.rank: int = dist.get_rank(group) if group else 0
        self.is_leader = self.rank == 0

    def from_leader(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, dist.get_global_rank(self._group, 0), self._group)
        return values[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values
