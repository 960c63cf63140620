"""Tiers: stores behind the pool. The names exported here are all that a third party's tier needs."""

from ..settings import TierUrl
from .base import Batching, Buffer, Context, Tier, TierError

__all__ = ["Batching", "Buffer", "Context", "Tier", "TierError", "TierUrl"]
