"""A segment of Ego4D's test set: a folder with a WAV file and a face crop for each frame that has one."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

from egocache.support.errors import MediaError

SOUND = "audio/aud.wav"


def crops_at(folder: Path, frames: Iterable[int]) -> Iterator[npt.NDArray[np.uint8] | None]:
    paths = {int(path.stem): path for path in folder.glob("face/*.jpg") if path.stem.isdecimal()}
    for frame in frames:
        yield _read(paths[frame]) if frame in paths else None


def _read(path: Path) -> npt.NDArray[np.uint8]:
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise MediaError(f"{path} is damaged or is not a picture ({error}). Download it again.") from None
