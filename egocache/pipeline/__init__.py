"""From datasets to cache entries: sources, decoding, stages, planning and execution."""
