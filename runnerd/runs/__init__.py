"""The engine: a run's life, from request to result."""
