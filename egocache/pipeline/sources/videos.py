"""Plain videos: each file is a clip whose faces and speech are left to detection."""

import unicodedata
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.sources.base import WEARER, SourceClip
from egocache.support.digests import digest_json, visible_files
from egocache.support.errors import InputError, MediaError
from egocache.support.terminal import log

VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"}
VIDEO_SUFFIXES |= {".ogv", ".ts", ".webm", ".wmv"}
SOUND_SUFFIXES = {".aac", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav"}
RENDERED = "Annotated by egocache"  # the comment in a video that `predict` drew on


def find(path: Path, dropped: Counter[str]) -> list[Path]:
    """The file, or the videos below a folder (its sound files if it has none).

    A folder's damaged files are left out. So are renderings, which would bring the same speech in under a new digest.
    """
    if not path.is_dir():
        is_media = path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES
        return [_checked(path)] if is_media else []
    files = visible_files(path)
    videos, sounds = ([f for f in files if f.suffix.lower() in kind] for kind in (VIDEO_SUFFIXES, SOUND_SUFFIXES))
    found, errors = [], []
    for file in videos or sounds:
        try:
            found.append(_checked(file))
        except InputError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    for problem in errors:
        log.warning("Left out: %s", problem)
    own = [file for file in found if not is_rendering(file)]
    dropped.update({"files that cannot be used": len(errors), "sound files beside videos": len(videos and sounds)})
    dropped["videos that predict rendered"] += len(found) - len(own)
    return own


def is_rendering(path: Path) -> bool:
    from egocache.pipeline.media.container import open_media

    with suppress(MediaError), open_media(Media(path=str(path))) as container:
        return container.metadata.get("comment") == RENDERED
    return False


def _checked(path: Path) -> Path:
    from egocache.pipeline.media.container import stated_duration_s  # other sources do without PyAV

    try:
        str(path.resolve()).encode()
        if stated_duration_s(Media(path=str(path))) > LONGEST_CLIP_S:
            raise InputError(f"{path} is over {LONGEST_CLIP_S // 3600} hours long. Cut it into parts.")
    except MediaError as error:
        raise InputError(str(error)) from None
    except UnicodeEncodeError:
        raise InputError(f"The path {str(path)!a} is not UTF-8 text. Rename the file.") from None
    return path.absolute()


def read(path: Path, box_only: bool) -> SourceClip:
    """Named after its file, suffix and all, since a spreadsheet would turn a bare `0001` into a number."""
    name = unicodedata.normalize("NFC", path.name).strip()
    media = Media(path=str(path.resolve()), box_only=box_only)
    return SourceClip(name, "", name, WEARER, media, [], detectable=("faces", "spans"))


def free_id(wanted: str, path: str, taken: Container[str]) -> str:
    """Files of one name in different folders are told apart by a digest of the path."""
    candidates = [wanted, *(f"{wanted}~{digest_json(path)[:length]}" for length in (4, 8, 32))]
    return next((candidate for candidate in candidates if candidate not in taken), candidates[-1])
