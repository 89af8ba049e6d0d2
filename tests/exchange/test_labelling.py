"""Exporting annotations, labelling them in a spreadsheet or in ELAN, and ingesting them again."""

import csv
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pytest
from pympi.Elan import Eaf
from support import CHEAP, snapshot, write_tables

import egocache
from egocache.cache_schema.entry import Steps
from egocache.pipeline.builtin.transcript import Transcript
from egocache.support.errors import InputError


def export(folder, elan, cache="cache"):
    return egocache.export(folder, elan=elan, cache=cache)


def catalog(cache="cache"):
    opened = egocache.open(cache).catalog
    return {name: (c.split, c.group, c.facets, opened.utterances[name]) for name, c in opened.clips.items()}


def edit_rows(path, edit):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    edit(rows)
    write_tables(Path(path).parent, [], rows)


def edit_tier(path, tier, values):
    """Sets the values of a tier's first annotations, and saves the document through another program."""
    document = Eaf(path)
    aligned, references, _, _ = document.tiers[tier]
    annotations, position = (aligned, 2) if aligned else (references, 1)
    for (name, fields), value in zip(annotations.items(), values, strict=False):
        annotations[name] = (*fields[:position], value, *fields[position + 1 :])
    document.to_file(path)


@pytest.mark.parametrize("elan", [False, True])
def test_an_export_reads_back_whole_and_nothing_is_computed_again(dataset, elan):
    dataset.add_clip("../=é: 1;2")
    for clip in dataset.clips:
        clip |= {"group": "g", "rotate": "", "audio": "", "audio_offset": "", "audio_track": "", "trust_boxes": "Yes"}
    dataset.clips[0] |= {"split": "val", "group": "h", "rotate": 180, "audio": "1.mp4", "audio_offset": 0.05}
    dataset.clips[1] |= {"split": "", "audio": "0.mp4", "audio_offset": -0.25, "audio_track": 1}
    for utterance, text in zip(dataset.utterances, ['=1 < 2 & "é"\nagain', "", "42"] * 4, strict=True):
        utterance["text"] = text
    for speaker, start, end in ("a", 0.2, 1), ("a", 1.8, 1.9), ("label", 0, 1), ("speaker", 0, 1), ("-1", 0, 1):
        dataset.utterances.append({"clip": "clip0", "speaker": speaker, "start": start, "end": end, "label": 1})
    egocache.extract(dataset.save(), stages=CHEAP)
    before, features = catalog(), snapshot("cache")

    assert export("out", elan).utterances == 17
    report = egocache.ingest("out")
    assert (catalog(), report.removed_clips) == (before, 0)
    assert egocache.extract(stages=CHEAP).computed == 0
    assert snapshot("cache") == features
    egocache.ingest("out", cache="another")
    assert catalog("another") == before
    assert egocache.open("another").clip("clip0").media.trusts_boxes


def test_elan_files_link_the_media_and_offer_the_labels(cache, dataset):
    export("out", elan=True)
    document = Eaf("out/clip0.eaf")
    (link,) = document.media_descriptors
    assert Path(urlparse(link["MEDIA_URL"]).path).samefile(dataset.folder / "0.mp4")
    assert Path("out", link["RELATIVE_MEDIA_URL"]).samefile(dataset.folder / "0.mp4")
    assert list(document.get_tier_names()) == ["me", "a", "label@a"]
    label_type = document.linguistic_types[document.get_parameters_for_tier("label@a")["LINGUISTIC_TYPE_REF"]]
    entries = document.get_cv_entries(label_type["CONTROLLED_VOCABULARY_REF"])
    assert [values[0][0] for values, _ in entries.values()] == ["1", "0"]

    edit_tier("out/clip0.eaf", "label@a", ["0", ""])
    egocache.ingest("out/clip0.eaf")
    assert [u.label for u in egocache.open().catalog.utterances["clip0"]] == [0, None, None]
    assert egocache.extract(stages=CHEAP).computed == 0

    document.rename_tier("a", "ana")
    document.to_file("out/clip0.eaf")
    with pytest.raises(InputError, match="the tier 'ana' has the participant 'a'"):
        egocache.ingest("out")


@pytest.mark.parametrize("elan", [False, True])
def test_corrected_transcripts_are_kept_and_untouched_ones_change_nothing(dataset, monkeypatch, elan):
    def summarise(stage, clip, heard):
        """Stands in for Whisper."""
        count, times_s = len(clip.spans), np.array([span.start_ms / 1000 for span in clip.spans])
        columns = {"values": np.full(count, "-Hi", object), "from_whisper": np.ones(count, bool)}
        return Steps(np.arange(count), times_s, np.ones(count, bool), columns)

    listens_to, unheard = Transcript.listens_to, []

    def note_what_whisper_skips(stage, clip):
        unheard.extend(text for span, text in clip.texts.items() if span not in listens_to(stage, clip))
        return []

    monkeypatch.setattr(Transcript, "listens_to", note_what_whisper_skips)
    monkeypatch.setattr(Transcript, "summarise", summarise)
    english = {"transcript.language": "en"}
    assert not egocache.extract(dataset.folder, stages=["transcript"], settings=english).failures
    export("out", elan)
    assert "-Hi" in Path("out/clip0.eaf" if elan else "out/utterances.csv").read_text()
    assert egocache.extract("out", stages=["transcript"], settings=english).computed == 0

    if elan:
        edit_tier("out/clip0.eaf", "a", ["High"])
    else:
        edit_rows("out/utterances.csv", lambda rows: (rows[0].update(transcript="High"), rows.reverse()))
    assert egocache.extract("out", stages=["transcript"], settings=english).computed == 1
    assert set(unheard) == {"High"}  # under the default source, so the correction is the transcript
    export("later", elan)
    assert egocache.extract("later", stages=["transcript"], settings=english).computed == 0
    texts = [u.text for utterances in egocache.open().catalog.utterances.values() for u in utterances]
    assert texts == ["High"] + [""] * 8


def test_transcripts_that_cannot_be_told_from_corrections_are_kept(tmp_path):
    spoken = {"clip": "c", "speaker": "a", "start": 0, "end": 1, "transcript": "Hi"}
    egocache.ingest(write_tables(tmp_path / "old", [{"clip": "c"}], [spoken]))
    assert egocache.open().utterances.text.tolist() == ["Hi"]
    assert egocache.open().clip("c").prefers_text
    with pytest.raises(InputError, match="row 2: transcript was edited, and text has other words"):
        egocache.ingest(write_tables(tmp_path / "old", [], [spoken | {"text": "Bye", "transcript_check": ""}]))


@pytest.mark.parametrize(("elan", "name"), [(False, "utterances.csv"), (True, "clip2.eaf"), (True, "clips.csv")])
def test_an_export_replaces_only_its_own_unedited_files(dataset, elan, name):
    egocache.ingest(dataset.folder)
    export("out", elan)
    export("out", elan)
    with Path("out", name).open("a") as file:
        file.write("\n")
    before = {file: file.stat().st_mtime_ns for file in Path("out").iterdir()}
    with pytest.raises(InputError, match=f"{name} exists.*may hold labels"):
        export("out", elan)
    assert {file: file.stat().st_mtime_ns for file in Path("out").iterdir()} == before
    with pytest.raises(InputError, match="may hold labels"):
        export(dataset.folder, elan)


def test_faces_that_were_never_sought_are_still_left_to_detection(dataset):
    (dataset.folder / "boxes.csv").unlink()
    egocache.ingest(dataset.folder)
    export("out", elan=True)
    egocache.ingest("out")
    assert egocache.open().clip("clip0").detectable == ("faces",)
