"""Mixtures: samples drawn from weighted sources."""
