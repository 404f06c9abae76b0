"""The XLA back end: one client's work as HLO with static shapes, run in lanes by a worker."""
