"""Who takes part in a round: cohort sampling, simulated speeds, deadlines and dropout."""
