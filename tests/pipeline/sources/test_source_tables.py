import csv
import io
import tempfile
import tracemalloc
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED

from egocache.cache_schema.annotations import Span, Utterance
from egocache.cache_schema.clip import Media
from egocache.pipeline.sources import tables
from egocache.support.errors import InputError

AMI = SHARED / "ami"
SPEECH = "clip,speaker,start,end,text,label\n"
BOXES = "clip,person,time,x,y,width,height,kind\n"
CLEAN = {
    "clips": "clip,media,split,group,wearer\nNA,,val,,\n007,video/a.mp4,train,g,Zoë\n",
    "utterances": SPEECH + '007,Zoë,2.5,3,Yes,\n007,B,1.033,2.25,"Hi, ""you""",1\nNA,李,0,1234.5,,0\n',
    "boxes": BOXES + "007,B,1.5,-10.5,20,100,120,face\n007,B,1.5,0,0,300,900,body\n007,B,1,1,2,3,4,\n",
}


def read(folder, **files):
    for name, text in (CLEAN | files).items():
        (folder / f"{name}.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return tables.read(folder)


def listed(boxes):
    people = [boxes.people[index] for index in boxes.person]
    return list(zip(people, boxes.time_ms.tolist(), boxes.xywh.tolist(), strict=True))


def content(reading):
    return [
        (c.id, c.split, c.group, c.wearer, c.media, c.utterances, listed(c.faces), listed(c.bodies))
        for c in reading.clips
    ]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def resaved(text, cell=str, **dialect):
    return written(([cell(value) for value in row] for row in csv.reader(io.StringIO(text))), **dialect)


def decimal_comma(cell):
    return cell if cell.endswith(".mp4") else cell.replace(".", ",")


def test_clean_tables(tmp_path):
    reading = read(tmp_path)
    speech = [Utterance(Span("B", 1033, 2250), 'Hi, "you"', 1), Utterance(Span("Zoë", 2500, 3000), "Yes")]
    faces = [("B", 1000, [1, 2, 3, 4]), ("B", 1500, [-10.5, 20, 100, 120])]
    bodies = [("B", 1500, [0, 0, 300, 900])]
    assert content(reading) == [
        ("007", "train", "g", "Zoë", Media(path=str(tmp_path / "video/a.mp4")), speech, faces, bodies),
        ("NA", "val", "NA", "", None, [Utterance(Span("李", 0, 1234500), "", 0)], [], []),
    ]
    assert (reading.root, reading.dropped, reading.partial_download) == (tmp_path, {}, False)


def test_optional_columns_and_rows_may_be_absent(tmp_path):
    utterances, boxes = "clip,speaker,start,end\na,B,0,1\n", "clip,person,time,x,y,width,height\n"
    reading = read(tmp_path, clips="clip\na\n", utterances=utterances, boxes=boxes + "a,B,0,1,2,3,4")
    speech = [Utterance(Span("B", 0, 1000))]
    assert content(reading) == [("a", "train", "a", "", None, speech, [("B", 0, [1, 2, 3, 4])], [])]
    reading = read(tmp_path, clips="clip\na\n", utterances=SPEECH, boxes=boxes)
    assert content(reading) == [("a", "train", "a", "", None, [], [], [])]


def test_the_folder_is_found_from_any_of_its_tables(tmp_path, monkeypatch):
    assert not tables.recognises(tmp_path)
    expected = content(read(tmp_path))
    (tmp_path / "boxes.csv").rename(tmp_path / "Boxes.CSV")
    (tmp_path / "a.mp4").touch()
    monkeypatch.chdir(tmp_path)
    for path in map(Path, (".", "clips.csv", "Boxes.CSV")):
        assert tables.recognises(path)
        assert content(tables.read(path)) == expected
    assert not tables.recognises(Path("a.mp4"))

    Path("Boxes.CSV").unlink()
    assert len(tables.read(tmp_path).clips[0].faces) == 0
    Path("clips.csv").unlink()
    assert tables.recognises(tmp_path)
    with pytest.raises(InputError, match=r"clips\.csv is absent"):
        tables.read(tmp_path)


FORMS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: resaved(text, delimiter=";"),
    "tabs": lambda text: resaved(text, delimiter="\t"),
    "decimal commas": lambda text: resaved(text, decimal_comma, delimiter=";"),
    "quoted decimal commas": lambda text: resaved(text, decimal_comma, quoting=csv.QUOTE_ALL),
    "sep line": lambda text: "\ufeffsep=;\n" + resaved(text, delimiter=";"),
    "spaces": lambda text: resaved(text, lambda cell: f" {cell}\xa0"),
    "header case": lambda text: text.replace(header := text.split("\n")[0], header.title()),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,, \n\n"),
    "title": lambda text: "Study 4; final\n\n" + text,
    "repeated header": lambda text: text + text.split("\n")[0],
    "extra columns": lambda text: "".join(f"notes,,{line}\n" for line in text.splitlines()),
    "empty cells left off": lambda text: "".join(line.rstrip(",") + "\n" for line in text.splitlines()),
    "backslashes": lambda text: text.replace("/", "\\"),
    "thousands": lambda text: text.replace("1234.5", '"1,234.5"'),
    "thousands, continental": lambda text: resaved(text, decimal_comma).replace("1234,5", "1.234,5"),
    "thousands, spaced": lambda text: text.replace("1234.5", "1\u202f234.5"),
    "minus sign": lambda text: text.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_spreadsheet_forms_give_the_clean_result(tmp_path, form):
    files = {name: FORMS[form](text) for name, text in CLEAN.items()}
    assert content(read(tmp_path, **files)) == content(read(tmp_path))


def test_accents_match_however_encoded_but_file_names_are_left_alone(tmp_path):
    clips = unicodedata.normalize("NFD", CLEAN["clips"].replace("a.mp4", "é.mp4"))
    clip = read(tmp_path, clips=clips).clips[0]
    assert (clip.wearer, Path(clip.media.path).name) == (clip.utterances[1].span.speaker, "e\u0301.mp4")


def test_splits(tmp_path):
    clips = "clip,split\na,Train\nb,VALID\nc,validation\nd,\ne,test\n"
    reading = read(tmp_path, clips=clips, utterances=SPEECH, boxes=BOXES)
    assert [clip.split for clip in reading.clips] == ["train", "val", "val", "", "test"]


def test_labels(tmp_path):
    labels = ["1.0", '"1,00"', "TRUE", "0.0", "False", ""]
    rows = "".join(f"007,B,{start},9,,{label}\n" for start, label in enumerate(labels))
    reading = read(tmp_path, utterances=SPEECH + rows + "007,Zoë,8,9,,0\n")
    assert [u.label for u in reading.clips[0].utterances] == [1, 1, 1, 0, 0, None, None]
    assert reading.dropped == {"labels on the wearer's own speech, ignored": 1}


def test_equal_rows_and_empty_boxes_are_left_out_and_counted(tmp_path):
    reading = read(
        tmp_path,
        clips="Title\n" + CLEAN["clips"] + "NA,,Valid,NA,\n",
        utterances=CLEAN["utterances"] + "NA,李,0.0001,1234.50,,FALSE\n" * 2,
        boxes=CLEAN["boxes"] + "007,B,1.0,1,2,3,4,Face\n007,B,1,1,2,0,4,\n",
    )
    assert content(reading) == content(read(tmp_path))
    assert reading.dropped == {
        "titles and repeated headers in clips.csv": 1,
        "repeated rows in clips.csv, merged": 1,
        "repeated rows in utterances.csv, merged": 2,
        "repeated rows in boxes.csv, merged": 1,
        "boxes with no width or height": 1,
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("clips", "", " has no header"),
        ("clips", "clip\n", " lists no clips"),
        ("clips", "clip,split\n,val\n", ", row 2: clip is empty"),
        ("clips", "clip,split\na,val\nb,val\na,train\n", ", rows 2 and 4: .*split 'val' and 'train'"),
        ("clips", "clip,media_path\n", ", row 1: there is a column 'media_path' but no 'media'"),
        ("clips", "clip,Clip\n", ", row 1: two columns are named 'clip'"),
        ("clips", ("clip\n" + "a\n" * 9000 + "é\n").encode("cp1252"), ", line 9002: .*Save it as CSV UTF-8"),
        ("clips", "clip\na\n".encode("utf-16"), ", line 1: .*Save it as CSV UTF-8"),
        ("utterances", "clip,speaker,start,end,lable\n", ", row 1: .* 'lable' but no 'label'"),
        ("utterances", "clip,speaker,strat,end\n", ", row 1: .* 'strat' but no 'start'"),
        ("utterances", "clip,who,start,end\n", ", row 1: there is no column 'speaker'"),
        ("utterances", "007,B,0,1,,\n" + SPEECH, ", row 1: data lies above the header"),
        ("utterances", SPEECH + "7,B,0,1,,\n7,B,1,2,,\n", ", row 2: clip '7' is not in clips.csv.* 2 rows"),
        ("utterances", SPEECH + "007,,0,1,,\n", ", row 2: speaker is empty"),
        ("utterances", SPEECH + "007,B,2,1,,\n", r", row 2: end \(1.0\) is not .* after start \(2.0\)"),
        ("utterances", SPEECH + "007,B,1,1.0001,,\n", ", row 2: end .* 1 ms after"),
        ("utterances", SPEECH + "007,B,-1,1,,\n", ", row 2: start is negative"),
        ("utterances", SPEECH + "007,B,0,90000,,\n", ", row 2: end .* milliseconds"),
        ("utterances", SPEECH + "007,B,nan,1,,\n", ", row 2: start is 'nan'"),
        ("utterances", SPEECH + "007,B,0,1e999,,\n", ", row 2: end is '1e999'"),
        ("utterances", SPEECH + "007,B,0,1:75,,\n", ", row 2: end is '1:75'"),
        ("utterances", SPEECH + "007,B,0,00:00:01:15,,\n", ", row 2: end is '00:00:01:15'"),
        ("utterances", SPEECH + "007,B,0,1.234.5,,\n", ", row 2: end is '1.234.5'"),
        ("utterances", SPEECH + "007,B,0,1,,10\n", ", row 2: label is '10'"),
        ("utterances", SPEECH + "007,B,0,1,,0.5\n", ", row 2: label is '0.5'"),
        ("utterances", SPEECH + "007,B,0,1,Hi, you,1\n", ", row 2: there are 7 cells"),
        ("utterances", SPEECH + '007,B,0,1,"Hi,1\n007,B,1,2,,0\n', ", row 2: .*double quote"),
        ("utterances", SPEECH + "007,B,0,1,,1\n007,B,0,1,,0\n", ", rows 2 and 3: .*label '1' and '0'"),
        ("utterances", "sep=,\n" + SPEECH + '007,B,0,1,"a\nb",1\n\n007,B,,2,,\n', ", row 4: start is empty"),
        ("utterances", SPEECH + '007,B,0.5,"1,234",,\n', ", row 2: '1,234' is ambiguous"),
        ("utterances", SPEECH + '007,B,"0,5",1.234,,\n', ", row 2: '1.234' is ambiguous"),
        ("utterances", "clip;speaker;start;end\n007;B;999;1.234\n", ", row 2: '1.234' is ambiguous"),
        ("utterances", "clip;speaker;start;end\n007;B;999;1,234\n", ", row 2: '1,234' is ambiguous"),
        ("boxes", BOXES + "x,B,0,1,2,3,4,\n", ", row 2: clip 'x' is not in clips.csv"),
        ("boxes", BOXES + "007,,0,1,2,3,4,\n", ", row 2: person is empty"),
        ("boxes", BOXES + "007,B,0,1,2,3,4,hand\n", ", row 2: kind is 'hand'"),
        ("boxes", BOXES + "007,B,0,1e40,2,3,4,\n", ", row 2: .*in pixels"),
        ("boxes", BOXES + "007,B,90000,1,2,3,4,\n", ", row 2: time .* milliseconds"),
        ("boxes", BOXES + "007,B,0,1,2,3,4,\n007,B,0.0001,1,9,3,4,\n", ", rows 2 and 3: .*y '2.0' and '9.0'"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_faults_are_named_with_file_row_and_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=rf"{name}\.csv{message}"):
        read(tmp_path, **{name: text})


def test_three_decimals_in_standard_csv_need_no_other_proof(tmp_path):
    reading = read(tmp_path, utterances=SPEECH + "007,B,1.033,2.067,,\n")
    assert reading.clips[0].utterances[0].span == Span("B", 1033, 2067)


def test_boxes_take_a_few_hundred_bytes_each(tmp_path):
    count = 10_000
    boxes = BOXES + "".join(f"007,Zoë,{i / 30},{i / 7},{i / 9},{1 + i / 11},40,face\n" for i in range(count))
    read(tmp_path)  # so that imports on first use are not counted
    tracemalloc.start()
    reading = read(tmp_path, boxes=boxes)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(reading.clips[0].faces) == count
    assert peak_bytes / count < 400


@pytest.mark.skipif(not AMI.is_dir(), reason="needs the AMI tables in ../shared")
def test_ami():
    reading = tables.read(AMI)
    labelled = Counter(c.split for c in reading.clips for u in c.utterances if u.label is not None)
    assert (labelled, reading.dropped) == ({"train": 11_256, "val": 7_053}, {})


words = st.text('07NA é李,;"\t\n.', max_size=8).map(str.strip)
spans = st.builds(
    lambda speaker, start_ms, length_ms: Span(speaker, start_ms, start_ms + length_ms),
    words.filter(bool),
    st.integers(0, 3_000_000),
    st.integers(1, 60_000),
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    speech=st.dictionaries(spans, st.tuples(words, st.sampled_from([None, 0, 1])), max_size=6),
    delimiter=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    shuffler=st.randoms(),
)
def test_utterances_survive_any_dialect_and_order(speech, delimiter, mark, shuffler):
    speech[Span("B", 500, 750)] = ("", None)  # 0.500 shows which mark is decimal
    utterances = [Utterance(span, *rest) for span, rest in speech.items()]
    rows = [
        ["NA", span.speaker, *(f"{ms // 1000}{mark}{ms % 1000:03}" for ms in span[1:]), text, label]
        for span, text, label in utterances
    ]
    shuffler.shuffle(rows)
    with tempfile.TemporaryDirectory() as folder:
        text = written([SPEECH.strip().split(","), *rows], delimiter=delimiter)
        reading = read(Path(folder), utterances=text)
    in_order = sorted(utterances, key=lambda u: (u.span.start_ms, u.span.end_ms, u.span.speaker))
    assert reading.clips[1].utterances == in_order


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    name=st.sampled_from(list(CLEAN)),
    at=st.integers(0, 120),
    cut=st.integers(0, 4),
    added=st.text(',;"\n\r\0.-e9 é', max_size=4),
)
def test_a_damaged_table_is_read_soundly_or_refused(name, at, cut, added):
    with tempfile.TemporaryDirectory() as folder:
        try:
            reading = read(Path(folder), **{name: CLEAN[name][:at] + added + CLEAN[name][at + cut :]})
        except InputError:
            return
    for clip in reading.clips:
        assert all(0 <= u.span.start_ms < u.span.end_ms for u in clip.utterances)
        assert (clip.faces.xywh[:, 2:] > 0).all()
