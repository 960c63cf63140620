"""The shared pool.

There is no daemon, and any process may be killed or stopped at any instruction.
"""
