"""Assets, checks, sensors and schedules. This is the only layer that imports dagster."""
