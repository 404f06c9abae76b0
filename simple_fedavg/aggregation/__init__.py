"""Aggregators: how the clients' updates become one."""
