"""What a run folder holds, for those that write it and those that read it."""
