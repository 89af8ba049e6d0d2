"""ELAN, Praat, RTTM and subtitle files, as their tools save them."""

import re
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from praatio import textgrid
from pympi.Elan import Eaf

from egocache.cache_schema.annotations import Span, Utterance
from egocache.pipeline.sources import annotation_files
from egocache.pipeline.sources.base import SourceClip
from egocache.pipeline.sources.spreadsheet import clock_seconds
from egocache.support.errors import InputError

VIDEO = Path("v.mp4")
SPEECH = [Utterance(Span("ana", 640, 2400), 'Say "hi"'), Utterance(Span("Zoë", 2500, 3000), "42")]
TIERS = {"ana": [(640, 2400, 'Say "hi"')], "Zoë": [(2500, 3000, "42")]}
RTTM = "SPEAKER v 1 0.640 1.760 <NA> <NA> ana <NA> <NA>\nSPEAKER v 1 2.500 0.500 <NA> <NA> Zoë <NA> <NA>\n"
SRT = '1\n00:00:00,640 --> 00:00:02,400\nSay\n<i>"hi"</i>\n\n2\n00:00:02,500 --> 00:00:03,000\n42\n'
VTT = (
    "WEBVTT\n\nNOTE by hand\n\nfirst\n00:00.640 --> 00:02.400 line:0\n<v ana>Say &quot;hi&quot;</v>\n\n"
    "00:00:02.500 --> 00:00:03.000\n<v.loud Zoë>42\n"
)
TEXTS = {
    "voices": {"v.vtt": VTT},
    "names before the words": {"v.srt": SRT.replace("Say", "ana: Say").replace("42", "[Zoë]: 42")},
    "turns and subtitles": {"v.rttm": ";; diarised\n" + RTTM + RTTM.replace(" v ", " w ").upper(), "v.srt": SRT},
    "export": {
        "v.txt": 'ana\t\t00:00:00.640\t0.64\t00:00:02.400\t2.4\t00:00:01.760\t1.76\tSay "hi"\n'
        "Zoë\t\t00:00:02.500\t2.5\t00:00:03.000\t3.0\t00:00:00.500\t0.5\t42\n"
    },
    "export in milliseconds": {"v.txt": '"#file:///v.mp4"\n\nA\tana\t640\t2400\t"Say ""hi"""\nB\tZoë\t2500\t3000\t42'},
    "export with commas": {"v.txt": 'Begin Time,End Time,ana,Zoë\n0.64,2.4,"Say ""hi""",\n2.5,3,,42\n'},
    "export with semicolons": {"v.txt": 'Begin Time;End Time;ana;Zoë\n0,64;2,4;Say "hi";\n2,5;3;;42\n'},
    "export by tier": {
        "v.txt": 'Begin Time - ss.msec\tEnd Time - ss.msec\tana\tZoë\n0.64\t2.4\tSay "hi"\t\n2.5\t3\t\t42\n'
    },
}
FORMS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").rstrip().encode(),
    "utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}


def read(*files, tiers="", dropped=None):
    clip, dropped = SourceClip("c", "", "c", "", None, []), Counter() if dropped is None else dropped
    return annotation_files.annotated(clip, list(map(Path, files)), VIDEO, tiers, dropped).utterances


def read_text(name, text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text, "utf-8")
        return read(Path(folder, name))


def eaf(tiers, participants=None, change=lambda document: None):
    document = Eaf()
    for name, intervals in tiers.items():
        document.add_tier(name, part=(participants or {}).get(name))
        for interval in intervals:
            document.add_annotation(name, *interval)
    change(document)
    document.to_file("v.eaf")
    return "v.eaf"


def grid(tiers, form="long_textgrid"):
    document = textgrid.Textgrid()
    for name, intervals in tiers.items():
        entries = [(start / 1000, end / 1000, text) for start, end, text in intervals]
        document.addTier(textgrid.IntervalTier(name, entries, 0, 3))
    document.addTier(textgrid.PointTier("claps", [(1, "x")], 0, 3))
    document.save("v.TextGrid", form, includeBlankSpaces=True)
    return "v.TextGrid"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", TEXTS)
def test_text_formats_give_the_same_speech(kind, form):
    for name, text in TEXTS[kind].items():
        Path(name).write_bytes(FORMS[form](text))
    assert read(*annotation_files.beside([VIDEO])[VIDEO]) == SPEECH


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", ["long_textgrid", "short_textgrid"])
def test_textgrids(length, form):
    path = Path(grid(TIERS | {"ana": [(0, 640, "sil"), *TIERS["ana"]]}, length))
    path.write_bytes(FORMS[form](path.read_text()))
    assert read(path) == SPEECH


@pytest.mark.parametrize("length", ["long_textgrid", "short_textgrid"])
def test_a_textgrid_that_was_cut_off_is_never_read_in_part(length):
    text = Path(grid(TIERS, length)).read_text()
    for end in range(0, len(text), 7):
        with suppress(InputError):
            assert read_text("v.TextGrid", text[:end]) == SPEECH
    last_tier = re.search(r'(item \[3\]:\s+class = )?"TextTier"', text)
    with pytest.raises(InputError, match="is cut off"):
        read_text("v.TextGrid", text[: last_tier.start()])


def test_elan_speakers_are_participants_and_times_count_from_the_medias_origin():
    def link(document):
        document.add_linked_file("file:///C:/other.wav", time_origin=5)
        document.add_linked_file("file:///C:/v.mp4", mimetype="video/mp4", time_origin=600)
        document.add_linguistic_type("free", "Symbolic_Association", timealignable=False)
        document.add_tier("German", "free", parent="A")
        document.add_ref_annotation("German", "A", 50, "Sag hallo")

    tiers, dropped = {"A": [(40, 1800, 'Say "hi"')], "B": [(1900, 2400, "42")]}, Counter()
    assert read(eaf(tiers, {"A": "ana", "B": "Zoë"}, link), dropped=dropped) == SPEECH
    assert +dropped == {"annotations on the tier 'German', which is not read": 1}
    assert read("v.eaf", tiers="German") == [Utterance(Span("German", 640, 2400), "Sag hallo")]


@pytest.mark.parametrize("write", [eaf, grid])
def test_labels_go_to_their_speakers_utterance(write):
    tiers = {"ana": [(0, 2000, "a")], "bo": [(500, 1500, "b")], "ana label": [(900, 1100, "1")]}
    assert [u.label for u in read(write(tiers | {"Label@bo": [(500, 1500, "0")]}))] == [1, 0]
    with pytest.raises(InputError, match="lies on 2 utterances"):
        read(write(tiers | {"label": [(600, 700, "1")]}))
    with pytest.raises(InputError, match="the label is 'maybe'"):
        read(write(tiers | {"label": [(0, 100, "maybe")]}))


@pytest.mark.parametrize(
    ("other", "participants", "cause"),
    [
        ("gaze", {}, "not all are named like speakers"),
        ("default", {}, "different kinds"),
        ("Blick", {"ana": "ana", "Zoë": "Zoë", "Blick": "ana"}, "one speaker has several"),
    ],
)
def test_ambiguous_tiers_are_listed_and_can_be_chosen(other, participants, cause):
    path = eaf(TIERS | {other: [(0, 900, "left")]}, participants)
    with pytest.raises(InputError, match=rf"{cause}\. It has: .*{other}.*clips\.csv.*tiers"):
        read(path)
    assert read(path, tiers="ana; Zoë") == SPEECH
    assert read(path, tiers="Zoë = bo;") == [Utterance(Span("bo", 2500, 3000), "42")]
    with pytest.raises(InputError, match="has no tier 'Ana'"):
        read(path, tiers="Ana")


def test_tiers_that_mark_the_same_times_are_not_two_people():
    with pytest.raises(InputError, match="the same times"):
        read(
            grid(
                {
                    "Satz": [(0, 900, "a b"), (1000, 1500, "c")],
                    "Wort": [(0, 400, "a"), (400, 900, "b"), (1000, 1500, "c")],
                }
            )
        )


def test_a_tier_may_name_no_speaker_or_one_in_each_interval():
    assert read(grid({"speech": [(0, 900, "a")]})) == [Utterance(Span("-1", 0, 900), "a")]
    assert read(grid({"Speaker": [(0, 900, "a")]})) == [Utterance(Span("a", 0, 900))]


def test_subtitles_without_names_have_unknown_speakers_and_keep_their_colons():
    unnamed = [Utterance(Span("-1", 640, 2400), 'Look: "hi"'), Utterance(Span("-1", 2500, 3000), "42")]
    assert read_text("v.srt", SRT.replace("Say", "Look:")) == unnamed
    assert read_text("v.srt", SRT.replace("02,500", "00,640").replace("03,000", "02,400"))[0].text == 'Say "hi" 42'
    two_voices = read_text("v.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n<v a>Hi</v> <v b>Bye\nnow</v>")
    assert [(u.span.speaker, u.text) for u in two_voices] == [("a", "Hi"), ("b", "Bye now")]


def test_files_of_one_role_must_agree():
    Path("v.vtt").write_text(VTT)
    assert read(eaf(TIERS), grid(TIERS), "v.vtt") == SPEECH
    with pytest.raises(InputError, match=r"v\.eaf and v\.TextGrid differ.*annotations"):
        read("v.eaf", grid({"ana": TIERS["ana"]}))


def test_sidecars_are_named_after_their_recording_and_hold_speech():
    texts = {"V.RTTM": RTTM, "v.mp4.vtt": VTT, "v.en-GB.srt": SRT, "v.two.srt": SRT, "v.two.mp4": "", "v2.srt": SRT}
    texts |= {"v.txt": "Notes\n1\t2\t3\n", "v.tsv": "start\tend\ttext\n640\t2400\tHi\n"}
    texts["v.SRT"] = "1\n00:00:00,000 --> 00:00:00,033\n<font>FrameCnt: 1 [iso: 100]</font>\n"
    for name, text in texts.items():
        Path(name).write_text(text)
    assert [f.name for f in annotation_files.beside([VIDEO])[VIDEO]] == ["V.RTTM", "v.en-GB.srt", "v.mp4.vtt"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("v.rttm", RTTM + "SPEAKER v 1 3 <NA> <NA> ana", "line 3: this is not a turn"),
        ("v.rttm", RTTM.replace(" v ", " x ") + RTTM.replace(" v ", " y "), "has turns for x, y, but none for"),
        ("v.rttm", RTTM.replace("1.760", "-1.760"), "impossible times"),
        ("v.srt", SRT.replace("500 -->", "500 ->"), "is not a cue"),
        ("v.vtt", VTT.replace("500 -->", "500 ->"), "is not a cue"),
        ("v.srt", "Hello", "neither SRT nor WebVTT"),
        ("v.eaf", "<ANNOTATION_DOCUMENT>", "not a whole ELAN document"),
        ("v.TextGrid", "{}", "not a TextGrid"),
        ("v.txt", "ana\t00:00:00:16\t00:00:02:10\tHi", "hh:mm:ss.ms"),
        ("v.txt", "a\t1\t2\tHi\tx.eaf\nb\t1\t2\tHi\ty.eaf", "several documents"),
        ("v.txt", "ana\t1\t2\tHi\nbo\t3\t4\tHo\nTotal\t4\t6", "ambiguous which tiers.*Total"),
        ("v.doc", "", "not a kind of annotation file"),
    ],
)
def test_faults_are_named(name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_text(name, text)


def clock(ms):
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}.{ms % 1000:03}"


def in_order(utterances):
    return sorted(utterances, key=lambda u: (u.span[1:], u.span.speaker))


speakers = st.sampled_from(["ana", "7", "Ana Lopez", "speaker 2", "李", "SPEAKER_00"])
spans = st.builds(lambda s, a, b: Span(s, a, a + b), speakers, st.integers(0, 8_000_000), st.integers(1, 60_000))


@given(st.integers(0, 86_400_000), st.sampled_from(".,"))
def test_clock_times_are_exact(ms, mark):
    assert round(1000 * clock_seconds(clock(ms).replace(".", mark))) == ms
    assert round(1000 * clock_seconds(f"{ms // 60_000}:{clock(ms)[6:]}")) == ms


@settings(max_examples=50)
@given(
    st.sets(spans, max_size=5), st.sampled_from([" ", "\t", "  "]), st.sampled_from(["<NA> <NA>", "<NA>", "0.9 <NA>"])
)
def test_any_rttm_reads_back(turns, space, ending):
    lines = [f"SPEAKER my 1 talk 1 {a / 1000} {(b - a) / 1000} <NA> <NA> {s} {ending}\n" for s, a, b in turns]
    assert read_text("v.rttm", "".join(lines).replace(" ", space)) == in_order(map(Utterance, turns))


@settings(max_examples=60)
@given(
    speech=st.dictionaries(
        spans,
        st.sampled_from(["Hi", "1", "2.5", ""]),
        min_size=1,
        max_size=4,
    ),
    forms=st.sets(st.sampled_from([0, 1, 2]), min_size=1),
    has_participant=st.booleans(),
    has_duration=st.booleans(),
)
def test_any_elan_export_reads_back(speech, forms, has_participant, has_duration):
    speech[Span("ana", 9_000_000, 9_000_500)] = "Bye"
    lines = []
    for (speaker, start, end), text in speech.items():
        times = [start, end, end - start] if has_duration else [start, end]
        cells = [(clock(ms), str(ms / 1000), str(ms))[form] for ms in times for form in sorted(forms)]
        lines.append("\t".join([speaker, *([speaker] if has_participant else []), *cells, text]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "v.txt").write_text("\n".join(lines))
        found = read(Path(folder, "v.txt"), tiers=";".join({span.speaker for span in speech}))
    assert found == in_order(Utterance(*item) for item in speech.items())


@pytest.mark.parametrize("name", ["v.eaf", "v.TextGrid", "v.rttm", "v.srt", "v.vtt", "v.txt"])
def test_a_damaged_file_is_read_soundly_or_refused(name):
    texts = {"v.rttm": RTTM, "v.srt": SRT, "v.vtt": VTT} | TEXTS["export"]
    text = (texts | {path: Path(path).read_text() for path in (eaf(TIERS), grid(TIERS))})[name]

    @settings(max_examples=25)
    @given(st.integers(0, len(text)), st.integers(0, 9), st.text('<>"\t\n\0.:-e9 ', max_size=3))
    def check(at, cut, added):
        with suppress(InputError):
            found = read_text(name, text[:at] + added + text[at + cut :])
            assert all(speaker and 0 <= start < end for (speaker, start, end), _, _ in found)

    check()
