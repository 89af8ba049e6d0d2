"""The on-disk format: keys, entries, commit and reading. The only code that touches Zarr."""
