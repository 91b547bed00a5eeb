"""A simulated mesh: the real policy, ledgers and schedulers, with measured costs for compute."""
