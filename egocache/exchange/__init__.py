"""Moving features, tables and annotations into and out of a cache."""
