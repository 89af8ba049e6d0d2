"""Head pose on keyframes, with the frames between interpolated."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from support import flat, write_tables, write_video

import egocache
from egocache.pipeline.backbones import sixdrepnet
from egocache.pipeline.extraction.keyframes import nearest_keyframes


@given(st.sets(st.tuples(st.integers(55, 75), st.integers(0, 1)), min_size=1), st.integers(1, 5), st.integers(55, 75))
def test_keyframes_enclose_each_frame_without_a_gap_a_jump_or_another_person(seen, stride, jump):
    frame, track = np.array(sorted(seen)).T
    box = np.array([[100.0 * (each >= jump), 0, 50, 50] for each in frame])
    before, after = nearest_keyframes(track, frame, box, stride)
    for row, (first, last) in enumerate(zip(before, after, strict=True)):
        assert track[first] == track[row] == track[last]
        assert first == row == last or frame[first] < frame[row] < frame[last] <= frame[first] + stride
        assert all((each, track[row]) in seen for each in range(frame[first], frame[last]))
        assert box[first, 0] == box[last, 0]
        assert (before[first], after[first], before[last], after[last]) == (first, first, last, last)


def test_a_steady_turn_is_recovered_in_every_frame_from_a_quarter_of_them(tmp_path, monkeypatch):
    """In place of the network, a box's x is its yaw in degrees. `b` follows `a` at once, and has a gap."""
    encoded = []

    def regress(faces):
        encoded.extend(faces)
        return (
            Rotation.from_euler("y", [[face.box[0]] for face in faces], degrees=True)
            .as_matrix()
            .mT[:, :2]
            .reshape(-1, 6)
        )

    regress.crop = lambda faces, squares: faces
    monkeypatch.setattr(sixdrepnet, "load_pose_model", lambda *_: regress)
    yaw = {("a", frame): frame / 4 for frame in range(150)}
    yaw |= {("b", frame): 30 + 5 * (frame > 160) for frame in range(150, 180) if frame != 160}
    boxes = [
        {"clip": "c", "person": person, "time": frame / 30, "x": x, "y": 4, "width": 24, "height": 24}
        for (person, frame), x in yaw.items()
    ]
    turns = [
        {"clip": "c", "speaker": who, "start": start, "end": end} for who, start, end in (("a", 0, 5), ("b", 5, 6))
    ]
    video = write_video(tmp_path / "v.mkv", [(frame / 30, flat(90)) for frame in range(180)])
    egocache.ingest(write_tables(tmp_path / "data", [{"clip": "c", "media": video}], turns, boxes))
    settings = {"sixdrepnet.weights": str(video), "sixdrepnet.max_gap_s": 0, "sixdrepnet.precision": "float32"}

    for exact, most in (False, 51), (True, 179):
        encoded.clear()
        egocache.extract(stages=["sixdrepnet"], settings=settings, exact=exact)
        cache = egocache.open()
        poses = [cache.read("sixdrepnet", utterance) for utterance in cache.utterances.id]
        assert [np.flatnonzero(~pose.present).tolist() for pose in poses] == [[], [10]]
        found = np.concatenate([pose.values[pose.present, 1] for pose in poses])
        np.testing.assert_allclose(np.degrees(found), list(yaw.values()), atol=0.01)
        assert most - 4 < len(encoded) <= most
