"""From files, arrays and named datasets to raw examples."""
