"""All that a host plugin may use of the cache, besides the leaves such as `settings` and `identity`.

This interface is internal, and may change. Start with `CacheClient`. No call raises for a fault of the machine: blocks
miss instead, and the log says why.
"""

from ..pool.buffers import ArrayRows
from ..pool.eviction import MAX_CHAIN_BLOCKS, Priorities
from ..pool.index import Group
from ..pool.lease import BlockBatch, Outcome
from ..pool.segment import FORMAT_VERSION
from ..pool.shadows import Demand
from .cache import CacheClient
from .layout import GroupLayout, Transfer, part_namespace
from .model_cache import BlockIds, ModelCache, SavePlan
from .pace import Pace
from .prefetch import Prefetch
from .prefix import Prefix
from .prefix_claim import PrefixClaim
from .registry import EngineInfo
from .stats import COUNTERS, GAUGES, Stats, counter_keys, label_name
from .watcher import BlockWatcher

__all__ = [
    "COUNTERS",
    "FORMAT_VERSION",
    "GAUGES",
    "MAX_CHAIN_BLOCKS",
    "ArrayRows",
    "BlockBatch",
    "BlockIds",
    "BlockWatcher",
    "CacheClient",
    "Demand",
    "EngineInfo",
    "Group",
    "GroupLayout",
    "ModelCache",
    "Outcome",
    "Pace",
    "Prefetch",
    "Prefix",
    "PrefixClaim",
    "Priorities",
    "SavePlan",
    "Stats",
    "Transfer",
    "counter_keys",
    "label_name",
    "part_namespace",
]
