"""The guard that keeps training data out of what is scored."""

from pathlib import Path

import msgspec
import pytest
from support import write_tables

import egocache
from egocache.cache_schema.leaks import refuse_overlap, seen_in
from egocache.support.errors import InputError

TALK = [(0.31, 1.2, "shall we start", 1), (1.5, 1.93, "yes", 0), (2.2, 4.07, "the first item", 1)]
SILENT = [(start, end, "", label) for start, end, _, label in TALK]
MEETING = [(3 * turn, 3 * turn + 1 + turn / 100, f"word{turn}", turn % 2) for turn in range(24)]
REGULAR = [(second, second + 1, "", second % 2) for second in range(3)]


def relabelled(rows):
    return [(start, end, text, 1 - label) for start, end, text, label in rows]


def check(train, val, group="", lacks_utterances=False):
    """Each split is a list of clips without media, and each clip a list of utterances."""
    clips, rows = [], []
    for split, contents in ("train", train), ("val", val):
        for index, content in enumerate(contents):
            name = f"{split}{index}"
            clips.append({"clip": name, "split": split, "group": group if split == "train" else ""})
            fields = "start", "end", "text", "label"
            rows += [{"clip": name, "speaker": name, **dict(zip(fields, row, strict=True))} for row in content]
    egocache.ingest(write_tables(Path("data"), clips, rows))
    catalog = egocache.open().catalog
    train, val = ([clip for clip in catalog.clips.values() if clip.split == split] for split in ("train", "val"))
    seen = seen_in(catalog, train)
    if lacks_utterances:
        seen = msgspec.structs.replace(seen, spans=[], utterances_without_media=[])
    refuse_overlap(seen, catalog, val, "val")


@pytest.mark.parametrize("lacks_utterances", [False, True])
@pytest.mark.parametrize(("original", "copy"), [(TALK, TALK), (SILENT, SILENT), (TALK, relabelled(TALK))])
def test_a_renamed_copy_without_media_is_refused(original, copy, lacks_utterances):
    with pytest.raises(InputError, match=r"val0 \(the same utterances\)"):
        check([original, REGULAR], [copy], lacks_utterances=lacks_utterances)


@pytest.mark.parametrize("group", ["meeting", ""])
def test_a_copy_of_one_view_of_a_meeting_is_refused(group):
    with pytest.raises(InputError, match="the same utterances"):
        check([TALK, relabelled(TALK)], [TALK], group)


@pytest.mark.parametrize(
    ("train", "copy"),
    [([MEETING, MEETING], relabelled(MEETING)), ([MEETING], MEETING[1:-1]), ([MEETING], MEETING[8:20])],
    ids=["views with no group", "rows deleted", "a part"],
)
def test_a_long_meeting_is_known_by_its_times_and_words(train, copy):
    with pytest.raises(InputError, match="the same utterances"):
        check(train, [copy])


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ([TALK], [[(start, end, f"other {text}", label) for start, end, text, label in TALK]]),
        ([SILENT], [relabelled(SILENT)]),
        ([REGULAR], [REGULAR]),
        ([TALK, TALK], [TALK]),
        ([MEETING], [[(start, end, f"other {text}", label) for start, end, text, label in MEETING]]),
    ],
    ids=["other words", "other labels", "too plain to tell", "a script that every group follows", "a long one"],
)
def test_clips_that_only_share_times_pass(train, val):
    check(train, val)


def test_groups_of_two_datasets_may_not_differ_only_in_case(tmp_path):
    def tables(name, group):
        spoken = [{"clip": name, "speaker": "a", "start": 0, "end": 1}]
        return write_tables(tmp_path / name, [{"clip": name, "group": group}], spoken)

    egocache.ingest(tables("one", "g0"))
    with pytest.raises(InputError, match=r"'G0' of .*two and group 'g0' of .*one differ only in case"):
        egocache.ingest(tables("two", "G0"))
    catalog = egocache.open().catalog
    assert list(catalog.clips) == ["one"]

    egocache.ingest(tables("two", "G0"), cache="other")
    other = egocache.open("other").catalog
    with pytest.raises(InputError, match=r"two \(group G0\)"):
        refuse_overlap(seen_in(catalog, [*catalog.clips.values()]), other, other.clips.values(), "val")


def test_training_and_scoring_refuse_a_renamed_copy():
    def ingest(name, **splits):
        """Each clip's utterances are `TALK`, moved by its own number of seconds."""
        clips = [{"clip": f"{split}{shift}", "split": split} for split, shifts in splits.items() for shift in shifts]
        rows = [
            {"clip": f"{split}{shift}", "speaker": "a", "start": start + shift, "end": end + shift, "label": label}
            for split, shifts in splits.items()
            for shift in shifts
            for start, end, _, label in TALK
        ]
        egocache.ingest(write_tables(Path(name), clips, rows), cache=f"{name}-cache")
        return f"{name}-cache"

    run = egocache.train_head("random", cache=ingest("clean", train=range(4), val=[4])).run
    leaky = ingest("leaky", train=range(4), val=[0])
    for command in lambda: egocache.evaluate(run, cache=leaky), lambda: egocache.train_head("random", cache=leaky):
        with pytest.raises(InputError, match=r"val0 \(the same utterances\)"):
            command()
