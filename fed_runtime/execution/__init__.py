"""Arguments, and how a cohort is divided among threads and devices."""
