"""All that an engine's plugin may use of the cache, besides the leaves such as `settings` and `identity`.

This interface is internal, and may change. Start with `CacheClient`. No call raises for a fault of the machine: blocks
miss instead, and the log says why.
"""

from ..pool.eviction.chain import Demand
from ..pool.eviction.policy import MAX_CHAIN_BLOCKS, Priorities
from ..pool.index.prefix_index import Group
from ..pool.segments.buffers import ArrayRows
from ..pool.segments.segment import FORMAT_VERSION
from ..pool.segments.stamp import tenant_of
from ..pool.slots.lease import BlockBatch, Outcome
from .cache import CacheClient
from .layout import GroupLayout, ModelLayout, Part, Transfer, part_namespace
from .mirror import PrefixUpdate, ProbeAnswer
from .model_cache import BlockIds, ModelCache, SavePlan
from .prefetch import Prefetch
from .prefill_lock import PrefillLock
from .prefill_rate import PrefillRate
from .prefix import Prefix
from .registry import EngineInfo, HostInfo
from .spread_cache import SpreadCache
from .stats import COUNTERS, GAUGES, Stats, counter_keys, label_name
from .tenancy import RETAIN_PARAMETER, Tenancy, read_tenancy
from .watcher import BlockWatcher

__all__ = [
    "COUNTERS",
    "FORMAT_VERSION",
    "GAUGES",
    "MAX_CHAIN_BLOCKS",
    "RETAIN_PARAMETER",
    "ArrayRows",
    "BlockBatch",
    "BlockIds",
    "BlockWatcher",
    "CacheClient",
    "Demand",
    "EngineInfo",
    "Group",
    "GroupLayout",
    "HostInfo",
    "ModelCache",
    "ModelLayout",
    "Outcome",
    "Part",
    "Prefetch",
    "PrefillLock",
    "PrefillRate",
    "Prefix",
    "PrefixUpdate",
    "Priorities",
    "ProbeAnswer",
    "SavePlan",
    "SpreadCache",
    "Stats",
    "Tenancy",
    "Transfer",
    "counter_keys",
    "label_name",
    "part_namespace",
    "read_tenancy",
    "tenant_of",
]
