"""The shared table: which slot holds which block, and the longest prefix that the pool has."""
