"""Looking after a cache: `status`, `verify` and `gc`."""
