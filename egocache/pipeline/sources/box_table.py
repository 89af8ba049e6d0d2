"""boxes.csv: from rows in the user's units, perhaps only at keyframes, to each clip's boxes in pixels."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from egocache.cache_schema.annotations import MAX_GAP_S, Boxes
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources.checks import refuse_past_the_end, surveyed
from egocache.pipeline.sources.spreadsheet import Columns, Sheet
from egocache.support.arrays import Array, Floats
from egocache.support.errors import InputError

XYWH = ["x", "y", "width", "height"]
COLUMNS = Columns(("clip", "person", "time", *XYWH), {"kind": "face"}, numeric=("time", *XYWH))

_MOST_PIXELS = 100_000
_BRIDGED_MS = 1000 * MAX_GAP_S + 1  # stages interpolate gaps of up to this length themselves
_WIDEST_KEYFRAMES_MS = 5000  # boxes that are usually further apart are sightings, and say nothing of the time between
_FILL_STEP_MS = 250


def read_boxes(
    sheet: Sheet, media: Mapping[str, Media | None], units: Mapping[str, str], dropped: Counter[str]
) -> dict[tuple[str, str], Boxes]:
    """By clip and kind. `media` and `units` are by clip."""
    rows = sheet.rows
    sheet.reject_cells("person", rows["person"] == "", "Give the person's speaker id.")
    kinds = rows["kind"].map({cell: cell.lower() or "face" for cell in rows["kind"].unique()})
    sheet.reject_cells("kind", ~kinds.isin(["face", "body"]), "Write face or body.")
    for column in XYWH:
        sheet.reject_cells(column, rows[column].abs() > _MOST_PIXELS, f"Give it in pixels, up to {_MOST_PIXELS}.")
    rows["kind"], rows["time"] = kinds, sheet.milliseconds("time") / 1000

    sheet.rows = rows[(rows["width"] > 0) & (rows["height"] > 0)]
    dropped["boxes with no width or height"] += len(rows) - len(sheet.rows)
    key = ["clip", "kind", "person", "time"]
    dropped[f"repeated rows in {sheet.path.name}, merged"] += sheet.merge_repeats(key, "person's box at one time")

    undeclared = (rows["clip"].map(units) == "") & rows.index.isin(sheet.rows.index)
    reach = max((rows["x"] + rows["width"])[undeclared].max(), (rows["y"] + rows["height"])[undeclared].max())
    boxes = {}
    for names, group in sheet.rows.groupby(["clip", "kind"]):
        clip, kind = map(str, names)
        place = f"{sheet.path}, clip {clip!r}"
        refuse_past_the_end([("the box", 0, round(1000 * group["time"].max()))], media[clip], place)
        xywh = _in_pixels(group[XYWH].to_numpy(), units[clip], kind, reach, media[clip], place)
        boxes[clip, kind] = Boxes.of(group["person"], group["time"], xywh)

    for kind in "face", "body":
        given = {key: own for key, own in boxes.items() if key[1] == kind}
        gaps_ms = [np.diff(own.time_ms)[np.diff(own.person) == 0] for own in given.values()]
        usual_ms = _median(np.concatenate([[], *gaps_ms]))
        for clip_and_kind, own in given.items():
            boxes[clip_and_kind] = _between_keyframes(own, usual_ms)
            dropped["boxes added between keyframes"] += len(boxes[clip_and_kind]) - len(own)
    return boxes


def _in_pixels(xywh: Floats, units: str, kind: str, reach: float, media: Media | None, place: str) -> Floats:
    """Converts the user's units. Without any, refuses boxes that are unlikely to count this picture's pixels.

    No box of the whole table extends beyond `reach`.
    """
    found = surveyed(media)
    picture_px = found.size_px(media.rotation_deg) if media and found and found.has_picture else None
    if units == "pixels" or not (units or picture_px):
        return xywh
    if not picture_px:
        raise InputError(f"{place}: boxes in {units} need the picture's size. Give the clip a readable video.")
    if units:
        whole = {"percent": [100], "shares": [1]}.get(units) or list(map(int, re.findall(r"\d+", units)))
        return xywh * np.tile(np.divide(picture_px, whole), 2)
    # A body may be mostly out of view, but a face that is worth a box is not.
    points = xywh[:, :2] + (xywh[:, 2:] / 2 if kind == "face" else 0)
    outside = (points > picture_px).any(axis=1).mean()
    # Tools write percentages with fractions. Whole numbers are suspect only in a far larger picture.
    is_suspect = max(picture_px) >= (1000 if (xywh == xywh.round()).all() else 200)
    if xywh[:, 2:].max() <= 1.5:
        cause, fix = "none is over a pixel or so in size, so they are probably shares of the picture", "`shares`"
    elif reach <= 110 and is_suspect:
        cause, fix = "all lie within about 100 of the corner, so they are probably in percent", "`percent`"
    elif outside > 1 / 3:
        cause = f"{outside:.0%} lie outside it, so they were probably drawn at another resolution or rotation"
        fix = "the size of the picture that they were drawn on, such as `1920x1080`"
    else:
        return xywh
    raise InputError(
        f"{place}: the picture is {picture_px[0]}x{picture_px[1]} pixels, and of the {kind} boxes {cause}. In "
        f"clips.csv, add a column `box_units` with {fix}, or with `pixels` if the boxes are right as they are."
    )


def _median(gaps_ms: Array) -> int:
    """The lower one, so that one long gap beside one short gap is not the usual length."""
    return int(np.quantile(gaps_ms, 0.5, method="lower")) if len(gaps_ms) else 0


def _between_keyframes(boxes: Boxes, tables_spacing_ms: int) -> Boxes:
    """Where boxes are usually further apart than stages interpolate, adds boxes in the gaps of the usual length."""
    tracks = []
    for index, person in enumerate(boxes.people):
        times_ms, xywh = boxes.time_ms[boxes.person == index], boxes.xywh[boxes.person == index]
        gaps_ms = np.diff(times_ms)
        # A track has a spacing of its own if it is dense or regular. A few scattered boxes are judged by the table.
        own_ms = _median(gaps_ms)
        is_regular = (np.abs(gaps_ms - own_ms) <= own_ms / 10).sum() >= max(3, len(gaps_ms) * 2 / 3)
        spacing_ms = own_ms if is_regular or (len(gaps_ms) >= 3 and own_ms <= _BRIDGED_MS) else tables_spacing_ms
        if _BRIDGED_MS < spacing_ms <= _WIDEST_KEYFRAMES_MS:
            # A gap of twice the spacing is a keyframe at which the person was not seen.
            gaps = np.flatnonzero((gaps_ms > _BRIDGED_MS) & (gaps_ms < 1.9 * spacing_ms))
            all_ms = np.union1d(times_ms, [t for i in gaps for t in range(times_ms[i], times_ms[i + 1], _FILL_STEP_MS)])
            times_ms, xywh = all_ms, np.column_stack([np.interp(all_ms, times_ms, values) for values in xywh.T])
        tracks.append((np.full(len(times_ms), person), times_ms / 1000, xywh))
    return Boxes.of(*map(np.concatenate, zip(*tracks, strict=True)))
