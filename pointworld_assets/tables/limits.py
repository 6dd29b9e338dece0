"""How large one table of the user's may be. A file that is added and one that is imported have the same limits."""

MOST_COLUMNS = 1000
MOST_CELLS = 30_000_000
MOST_VALUES = 100_000_000
"""Each item of a list counts as a value."""
