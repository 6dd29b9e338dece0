"""Settings, paths, receipts, atomic writes and errors."""
