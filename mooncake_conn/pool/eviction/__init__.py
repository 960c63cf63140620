"""Which block goes first when the pool is full.

A request's `chain` finds in the `history` when its blocks were last used, and gives each a class. `hit_density` learns
how soon each class returns. `policy` ranks blocks by that, `shares` keeps some for each of the `tenants`, and
`victims` finds the lowest of the rest.

Time is a clock that counts requests, so that a replay at full speed behaves like an engine. All state is in the table.
It is written without a lock: a lost update can cost a hit, and never gives a wrong one.
"""
