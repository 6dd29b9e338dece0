"""Clips as stored: where their bytes are, what the gate says of them, and what may remove them."""
