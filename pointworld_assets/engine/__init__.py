"""What is the same for every step: staleness, attempts, the disk budget and launching."""
