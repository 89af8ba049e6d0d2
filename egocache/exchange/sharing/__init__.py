"""Copying a cache to and from object storage, or another folder."""
