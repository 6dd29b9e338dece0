"""A dataset is a table of clips. A recipe chooses its rows, and `writer.py` turns rows into a folder."""
