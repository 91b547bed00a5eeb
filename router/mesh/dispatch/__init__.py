"""Sends a request along its route, and tries again when a node fails.

`retry_loop` and `failures` serve any call to a node. The rest is particular to generating tokens,
and `dispatch` joins it to that loop.
"""
