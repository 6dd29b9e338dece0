"""Tables and what fills them: the gate, measurements, splits, SQL and pictures."""
