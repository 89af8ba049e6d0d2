"""Applying a run to a video."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from egocache.api.opening import Location, Values

if TYPE_CHECKING:
    from egocache.prediction import Prediction


def predict(
    run: Location,
    video: Location,
    *,
    out: Location | None = None,
    render: Location | None = None,
    settings: Values | None = None,
    cache: Location | None = None,
    device: str = "auto",
    rotate: int | None = None,
    trust_code: bool = False,
) -> "Prediction":
    """Say who spoke in a video, and whether to the wearer. Writes CSV, JSON and WebVTT, and a video if asked.

    Args:
        out: a folder, or the files' name without a suffix. By default, the video's name in the current folder.
        render: an .mp4 file, in which to draw the results on the video.
        settings: `STAGE.KEY` for detection, or for where the run's weights are on this machine.
        cache: add the video to this cache. By default it gets a private one, which `gc` can remove.
        rotate: degrees to turn the picture clockwise.
        trust_code: run the head and stage files that are stored in the run.
    """
    from egocache.heads.runs.run import Run
    from egocache.prediction import predict

    out, render, cache = (os.fspath(place or "") for place in (out, render, cache))
    return predict(Run(run, trust_code), Path(video).expanduser(), out, render, settings or {}, cache, device, rotate)
