"""Which block goes first when the pool is full, and what other capacities would hit."""
