"""Applying a run to a video."""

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
) -> "Prediction":
    """Say who spoke in a video, and whether to the wearer. Writes CSV, JSON and WebVTT, and a video if asked."""
    from egocache.prediction import predict

    out, render, cache = (Path(path).expanduser() if path else None for path in (out, render, cache))
    paths = Path(run).expanduser(), Path(video).expanduser()
    return predict(*paths, out=out, render=render, settings=settings or {}, cache=cache, device=device)
