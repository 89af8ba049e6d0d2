"""Small helpers that every layer may use. Nothing here knows about caches, stages or heads."""
