"""Subsets and mixtures: training data chosen from what the pipeline has checked."""
