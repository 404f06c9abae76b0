"""The loop over rounds, and what it saves, checks and reports."""
