"""Downloads of weights, from the Hugging Face Hub or a web address, as far as EGOCACHE_DOWNLOADS allows."""

import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlparse

from platformdirs import user_cache_path

from egocache.support.errors import EgocacheError, InputError
from egocache.support.terminal import log

Check = Callable[[Path], object]  # raises InputError if a file is not the one that was wanted

_CONNECT_AND_READ_TIMEOUTS_S = 5, 30


class DownloadError(EgocacheError):
    """Its message is only the cause. The caller adds what was wanted, and how else to get it."""


def allowed_downloads() -> str:
    """`all`, `hub` or `none`."""
    given = os.environ.get("EGOCACHE_DOWNLOADS", "")
    if (allowed := given.strip().lower() or "all") not in ("all", "hub", "none"):
        raise InputError(f"EGOCACHE_DOWNLOADS is '{given}'. Set it to all, hub or none.")
    return allowed


def in_hub_cache(repository: str, filename: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        cached = try_to_load_from_cache(repository, filename, revision=revision)
    except HFValidationError:  # not a repository's name
        return None
    return Path(cached) if isinstance(cached, str) else None


def download_from_hub(repository: str, filename: str, revision: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    if allowed_downloads() == "none":
        raise DownloadError("EGOCACHE_DOWNLOADS is none")
    try:
        # Without a network this fails at once, where the download itself would retry for half a minute.
        get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision))
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the Hub client raises from several unrelated families
        raise DownloadError(_first_line(error)) from None


def download_path(address: str) -> Path:
    """Where the download from an address is kept."""
    from pooch.utils import unique_file_name

    return user_cache_path("egocache") / "weights" / unique_file_name(address)


def download(address: str, check: Check) -> Path:
    """Download a file unless that was done before. It is kept only if `check` accepts it."""
    import pooch

    if (path := download_path(address)).is_file():
        return path
    allowed = allowed_downloads()
    if allowed == "none" or (allowed == "hub" and urlparse(address).hostname != "huggingface.co"):
        raise DownloadError(f"EGOCACHE_DOWNLOADS is {allowed}")

    def download_and_check(url: str, target: str, _: object) -> None:
        log.info("Downloading %s", url)
        pooch.HTTPDownloader(timeout=_CONNECT_AND_READ_TIMEOUTS_S)(url, target, None)
        check(Path(target))  # dead links often answer with a web page

    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(address, None, path.name, path.parent, downloader=download_and_check))
    except InputError:
        raise DownloadError("it is not the expected checkpoint") from None
    except OSError as error:
        raise DownloadError(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:160] or type(error).__name__
