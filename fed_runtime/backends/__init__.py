"""What compiles a scheduled graph and runs it for a shard of the cohort."""
