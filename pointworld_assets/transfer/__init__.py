"""Getting bytes here: sources, retries and packages."""
