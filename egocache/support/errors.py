"""Errors meant for people: each message names the thing, the cause and the fix."""


class EgocacheError(Exception):
    """Work that could not be done."""

    exit_status = 1


class InputError(EgocacheError):
    """Bad input or usage."""

    exit_status = 2


class MediaError(EgocacheError):
    """A video or audio file that cannot be decoded."""


class DamagedError(EgocacheError):
    """Stored bytes that differ from what was committed."""


class NotExtractedError(InputError):
    """Features that are absent, stale or failed. That is never the same as a masked step."""
