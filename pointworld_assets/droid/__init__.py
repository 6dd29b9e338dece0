"""All that knows this dataset: ids, the manifest, flows files, trajectories, the gate and measuring."""
