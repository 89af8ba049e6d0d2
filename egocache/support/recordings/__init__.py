"""What a media file holds. Keys depend on that, so this lies below the cache. Decoders are in `pipeline/media`."""
