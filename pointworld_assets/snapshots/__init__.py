"""Named, immutable versions of the dataset, in a store where equal chunks are kept once."""
