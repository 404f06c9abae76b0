"""From CSV files and DataFrames to raw examples."""
