"""What a media file holds, and whether it needs special decoding.

Keys depend on the answer, so this package lies below the cache. The decoders are in `pipeline/media`.
"""
