"""The outside data: sources, the manifest, packages, flows files, calibration and trajectories."""
