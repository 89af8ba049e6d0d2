"""Finding weights: in a local folder, on the Hugging Face Hub, or at their authors' address."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlparse

from platformdirs import user_cache_path

from egocache.support.errors import InputError
from egocache.support.terminal import log


class WeightsUnavailable(InputError):
    """A default model that is not on this machine and cannot be downloaded. The message says how to get it.

    A wrong file or name that the user gave is a plain `InputError`, so that it is never replaced by a fallback.
    """


def hub_file(model: str, filename: str) -> Path:
    """A file of a local model folder or a Hub repository. Once downloaded, it needs no network."""
    if (folder := Path(model).expanduser()).is_dir():
        if not (folder / filename).is_file():
            raise InputError(f"{folder} has no {filename}. Name a folder that holds the whole model.")
        return folder / filename

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, filename))
    except Exception as error:  # the Hub client raises from several unrelated families
        raise InputError(
            f"'{model}' is not a folder, and {filename} could not be fetched from the Hugging Face Hub under "
            f"that name ({_first_line(error)}). Check the name and the network, or name a local folder."
        ) from None


def file_or_download(location: str, check: Callable[[Path], object], advice: str) -> Path:
    """A local file, or one downloaded once. A download is kept only if `check` accepts it."""
    if urlparse(location).scheme not in ("http", "https"):
        if not (path := Path(location).expanduser()).is_file():
            raise InputError(f"{path} is not a file. {advice}")
        return path

    import pooch

    def download(url: str, target: str, _: object) -> None:
        log.info("Downloading %s", url)
        pooch.HTTPDownloader(timeout=30)(url, target, None)
        check(Path(target))  # dead links often answer with a web page

    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(location, None, path=user_cache_path("egocache") / "weights", downloader=download))
    except (OSError, InputError) as error:
        cause = "it is not the expected checkpoint" if isinstance(error, InputError) else _first_line(error)
        raise InputError(f"Could not download {location} ({cause}). {advice}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
