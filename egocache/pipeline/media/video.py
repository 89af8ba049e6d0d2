"""The pictures that a player would show at given frames of the 30 Hz grid."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.video.reformatter import VideoReformatter
from PIL import Image

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import GRID_HZ, LONGEST_CLIP_S
from egocache.pipeline.media.colour import tone_mapped
from egocache.pipeline.media.container import survey_of
from egocache.pipeline.media.player import Player
from egocache.support.arrays import Array
from egocache.support.errors import MediaError
from egocache.support.recordings.survey import Transfer

Picture = npt.NDArray[np.uint8]  # [height, width, 3], RGB, upright

_MOST_STRETCH = 4  # beyond this, the file's tag is a mistake


class TimedPicture(NamedTuple):
    frame: int
    picture: Picture
    scale: float  # from pixels of the file's picture to pixels of this one
    time_s: float = 0.0  # when it came on show, which at other rates than 30 Hz is not the frame's time
    part: int = 0  # how many joins lie before it
    damaged_count: int = 0  # of the file's pictures so far


def pictures_at(media: Media, frames: Iterable[int], tone_map: bool = True) -> Iterator[Picture | None]:
    """One picture for each of the rising frame numbers, or None where the file has none or a damaged one.

    A caller that keeps only parts of each picture turns `tone_map` off, and applies `tone_mapped` to those parts.
    """
    if media.is_segment:
        paths = {int(path.stem): path for path in Path(media.path).glob("face/*.jpg") if path.stem.isdecimal()}
        yield from (_read_image(paths[frame]) if frame in paths else None for frame in frames)
        return
    wanted = list(frames)
    done = 0
    for timed in timed_pictures_at(media, wanted, tone_map):
        place = wanted.index(timed.frame, done)
        yield from [None] * (place - done) + [timed.picture]
        done = place + 1
    yield from [None] * (len(wanted) - done)


def _read_image(path: Path) -> Picture:
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise MediaError(f"{path} is damaged or is not a picture ({error}). Download it again.") from None


def timed_pictures_at(
    media: Media, frames: Iterable[int], tone_map: bool = True, scale_for: Callable[[int], float] | None = None
) -> Iterator[TimedPicture]:
    """Those of a video's frames that have a picture, resized by `scale_for(shorter side)` if it is given."""
    if not survey_of(media).has_picture:
        return
    with ExitStack() as files:
        player, convert = Player(media, files), _Converter(media, tone_map)
        for frame in frames:
            if media.duration_s is not None and frame >= round(media.duration_s * GRID_HZ):
                return
            if (shown := player.shown_at(frame)) is not None:
                scale = scale_for(min(shown.width, shown.height)) if scale_for else None
                picture = convert(shown, scale)
                yield TimedPicture(frame, picture, scale or 1, player.shown_since_s, player.part, player.damaged_count)
            elif player.has_ended:
                return


def sample_pictures(media: Media, stride: int, scale_for: Callable[[int], float]) -> Iterator[TimedPicture]:
    """Every `stride`-th frame that has a picture, to the clip's end."""
    return timed_pictures_at(media, range(0, LONGEST_CLIP_S * GRID_HZ, stride), scale_for=scale_for)


def quickest_frames(media: Media) -> list[int]:
    """The frames that `pictures_at` reaches straight from a keyframe, rising. Empty if the file does not tell."""
    if media.is_segment or not survey_of(media).has_picture:
        return []
    with ExitStack() as files:
        return Player(media, files).quickest_frames()


@functools.lru_cache(maxsize=64)
def transfer_of(media: Media) -> Transfer:
    """How the clip's pictures encode light, which `tone_mapped` needs to know."""
    picture = None if media.is_segment else survey_of(media).picture
    return picture.transfer if picture else "sdr"


@functools.lru_cache(maxsize=64)
def stretch_of(media: Media) -> Array:
    """The factors [4] for x, y, width and height that make the upright picture's pixels square. None is below 1.

    DV and AVCHD need this. Boxes count the file's own pixels, but backbones must see a player's picture.
    """
    picture = survey_of(media).picture
    if picture is None or not 1 / _MOST_STRETCH <= picture.pixel_aspect <= _MOST_STRETCH:
        return np.ones(4)
    is_turned = (picture.quarter_turns + media.rotation_deg // 90) % 2
    aspect = 1 / picture.pixel_aspect if is_turned else picture.pixel_aspect
    return np.tile([max(aspect, 1), max(1 / aspect, 1)], 2)


def stretched(picture: Picture, stretch: Array) -> Picture:
    """The picture with square pixels."""
    if stretch.max() == 1:
        return picture
    width, height = np.rint(stretch[:2] * picture.shape[1::-1]).astype(int).tolist()
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))


class _Converter:
    """Makes upright RGB pictures. A decoded frame that is shown again gives the very same array."""

    def __init__(self, media: Media, tone_map: bool) -> None:
        self._reformatter = VideoReformatter()  # shared, since setting one up costs more than using it
        self._transfer: Transfer = transfer_of(media) if tone_map else "sdr"
        # For 8 bits FFmpeg repeats the colour samples. HDR's features are nearest to those if it does the same.
        self._chroma_filter = "BILINEAR" if transfer_of(media) == "sdr" else "POINT"
        self._is_mirrored = "mirrored" in survey_of(media).picture_quirks
        self._rotation_deg = media.rotation_deg
        self._converted: av.VideoFrame | None = None

    def __call__(self, frame: av.VideoFrame, scale: float | None = None) -> Picture:
        if frame is not self._converted:
            self._converted, self._picture = frame, self._convert(frame, scale)
        return self._picture

    def _convert(self, frame: av.VideoFrame, scale: float | None) -> Picture:
        if scale is None:  # threads would cost more than the work
            rgb = self._reformatter.reformat(frame, format="rgb24", interpolation=self._chroma_filter, threads=1)
        else:
            width, height = (max(round(side * scale), 1) for side in (frame.width, frame.height))
            rgb = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA")
        picture = rgb.to_ndarray().astype(np.uint8, copy=False)
        if self._transfer != "sdr":
            picture = np.asarray(tone_mapped(Image.fromarray(picture), self._transfer))
        if self._is_mirrored:
            picture = picture[::-1]
        return np.rot90(picture, round((frame.rotation - self._rotation_deg) / 90))
