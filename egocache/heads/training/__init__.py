"""Training a head from the cache, alone or in a sweep."""
