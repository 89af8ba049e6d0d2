"""boxes.csv: from rows in the user's units, perhaps only at keyframes, to each clip's boxes in pixels."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from egocache.cache_schema.annotations import MAX_GAP_S, Boxes
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.checks import LATEST_END_S, length_of, past_the_end, surveyed
from egocache.pipeline.sources.spreadsheet import Columns, Sheet
from egocache.support.arrays import Array, Floats
from egocache.support.errors import InputError

XYWH = ["x", "y", "width", "height"]
COLUMNS = Columns(("clip", "person", "time", *XYWH), {"kind": "face"}, numeric=("time", *XYWH), times=("time",))

_MOST_PIXELS = 100_000
_WIDEST_KEYFRAMES_MS = 5000  # boxes that are usually further apart are sightings, and say nothing of the time between
_FILL_STEP_MS = 250


def read_boxes(
    sheet: Sheet, media: Mapping[str, Media | None], units: Mapping[str, str], dropped: Counter[str]
) -> dict[tuple[str, str], Boxes]:
    """By clip and kind. `media` and `units` are by clip."""
    rows = sheet.rows
    sheet.reject(rows["person"] == "", lambda _: "person is empty. Give the person's speaker id.")
    kinds = rows["kind"].map({cell: cell.lower() or "face" for cell in rows["kind"].unique()})
    sheet.reject(~kinds.isin(["face", "body"]), lambda row: f"kind is {row['kind']!r}. Write face or body.")
    sheet.reject(
        (rows[XYWH].abs() > _MOST_PIXELS).any(axis="columns"),
        lambda _: f"the box has a value beyond {_MOST_PIXELS}. Give x, y, width and height in pixels.",
    )
    rows["kind"], rows["time"] = kinds, sheet.milliseconds("time") / 1000

    is_sized = (rows["width"] > 0) & (rows["height"] > 0)
    dropped["boxes with no width or height"] += int((~is_sized).sum())
    sheet.rows = rows = rows[is_sized]
    key = ["clip", "kind", "person", "time"]
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(key, "person's box at one time")

    undeclared = rows["clip"].isin([clip for clip, unit in units.items() if not unit])
    reach = max((rows["x"] + rows["width"])[undeclared].max(), (rows["y"] + rows["height"])[undeclared].max())
    boxes = {}
    for names, group in sheet.rows.groupby(["clip", "kind"]):
        clip, kind = map(str, names)
        place, xywh = f"{sheet.path}, clip {clip!r}", group[XYWH].to_numpy()
        if (last_s := group["time"].max()) > length_of(media[clip]) + LATEST_END_S:
            raise past_the_end(f"{place}: the box at {last_s} s", media[clip])
        if units[clip]:
            xywh = xywh * _pixels_per_unit(units[clip], media[clip], place)
        else:
            _check_units(xywh, kind, reach, media[clip], place)
        boxes[clip, kind] = Boxes.of(group["person"], group["time"], xywh)

    for kind in "face", "body":
        given = {key: own for key, own in boxes.items() if key[1] == kind}
        gaps_ms = [np.diff(own.time_ms)[np.diff(own.person) == 0] for own in given.values()]
        usual_ms = _median(np.concatenate([[], *gaps_ms]))
        for clip_and_kind, own in given.items():
            boxes[clip_and_kind] = _between_keyframes(own, usual_ms)
            dropped["boxes added between keyframes"] += len(boxes[clip_and_kind]) - len(own)
    return boxes


def _picture_px(media: Media | None) -> tuple[int, int] | None:
    found = surveyed(media)
    return found.size_px(media.rotation_deg) if media and found and found.has_picture else None


def _pixels_per_unit(units: str, media: Media | None, place: str) -> Floats:
    if units == "pixels":
        return np.ones(4)
    if not (picture_px := _picture_px(media)):
        raise InputError(f"{place}: boxes in {units} need the picture's size. Give the clip a video that can be read.")
    whole = {"percent": [100], "shares": [1]}.get(units) or list(map(int, re.findall(r"\d+", units)))
    return np.tile(np.divide(picture_px, whole), 2)


def _check_units(xywh: Floats, kind: str, reach: float, media: Media | None, place: str) -> None:
    """Refuses boxes that are unlikely to count this picture's pixels. No box of the table extends beyond `reach`."""
    if not (picture_px := _picture_px(media)):
        return
    # A body may be mostly out of view, but a face that is worth a box is not.
    points = xywh[:, :2] + (xywh[:, 2:] / 2 if kind == "face" else 0)
    outside = (points > picture_px).any(axis=1).mean()
    is_typed = (xywh == xywh[0].round()).all()  # one fixed box of whole numbers was not converted by a tool
    if xywh[:, 2:].max() <= 1.5:
        cause, fix = "none is over a pixel or so in size, so they are probably shares of the picture", "`shares`"
    elif reach <= 110 and max(picture_px) >= 200 and not is_typed:
        cause, fix = "all lie within about 100 of the corner, so they are probably in percent", "`percent`"
    elif outside > 1 / 3:
        cause = f"{outside:.0%} lie outside it, so they were probably drawn at another resolution or rotation"
        fix = "the size of the picture that they were drawn on, such as `1920x1080`"
    else:
        return
    raise InputError(
        f"{place}: the picture is {picture_px[0]}x{picture_px[1]} pixels, and of the {kind} boxes {cause}. In "
        f"clips.csv, add a column `box_units` with {fix}, or with `pixels` if the boxes are right as they are."
    )


def _median(gaps_ms: Array) -> int:
    """The lower one, so that one long gap beside one short gap is not the usual length."""
    return int(np.quantile(gaps_ms, 0.5, method="lower")) if len(gaps_ms) else 0


def _between_keyframes(boxes: Boxes, tables_spacing_ms: int) -> Boxes:
    """Where boxes are usually further apart than stages interpolate, adds boxes in the gaps of the usual length."""
    longest_bridged_ms = 1000 * MAX_GAP_S + 1
    parts = []
    for index, person in enumerate(boxes.people):
        is_own = boxes.person == index
        times_ms, xywh = boxes.time_ms[is_own], boxes.xywh[is_own]
        gaps_ms = np.diff(times_ms)
        # A track has a spacing of its own if it is dense or regular. A few scattered boxes are judged by the table.
        own_ms = _median(gaps_ms)
        is_regular = (np.abs(gaps_ms - own_ms) <= own_ms / 10).sum() >= max(3, len(gaps_ms) * 2 / 3)
        is_dense = len(gaps_ms) >= 3 and own_ms <= longest_bridged_ms
        spacing_ms = own_ms if is_regular or is_dense else tables_spacing_ms
        if longest_bridged_ms < spacing_ms <= _WIDEST_KEYFRAMES_MS:
            # A gap of twice the spacing is a keyframe at which the person was not seen.
            for gap in np.flatnonzero((gaps_ms > longest_bridged_ms) & (gaps_ms < 1.9 * spacing_ms)):
                new_ms = np.arange(times_ms[gap] + _FILL_STEP_MS, times_ms[gap + 1], _FILL_STEP_MS)
                share = (new_ms[:, None] - times_ms[gap]) / gaps_ms[gap]
                parts.append(([person] * len(new_ms), new_ms, xywh[gap] + share * (xywh[gap + 1] - xywh[gap])))
    if not parts:
        return boxes
    given = np.array(boxes.people)[boxes.person], boxes.time_ms, boxes.xywh
    people, times_ms, xywh = map(np.concatenate, zip(given, *parts, strict=True))
    return Boxes.of(people, times_ms / 1000, xywh)
