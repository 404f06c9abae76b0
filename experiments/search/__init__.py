"""The search of `fedlean-frontier`: for the fewest bytes, or the best score on a budget."""
