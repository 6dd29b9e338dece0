"""Questions about everything a home holds: where a clip came from, and whether the bytes are sound."""
