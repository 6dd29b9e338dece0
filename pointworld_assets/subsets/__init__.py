"""Subsets: `choice.py` says which clips, `part.py` writes one shard's, and `subset_writer.py` the whole."""
