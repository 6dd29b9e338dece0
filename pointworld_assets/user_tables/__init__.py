"""Where the user's own tables come from: measurements, saved files and reviews."""
