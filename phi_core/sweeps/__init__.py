"""Plan and run a sweep, and summarise its verdicts as bands."""
