"""The one route for downloads: what they cost, their order, and how a command gets its clips."""
