"""Who looks at whom in each frame of speech, from the AMI corpus's gaze annotations.

An example of a stage that works from a side file, and decodes nothing:

    egocache extract ami --stage examples/gaze.py --set gaze.file=ami/gaze.csv
"""

from pathlib import Path

import numpy as np
import pandas as pd

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.stage import DerivedStage

PEOPLE = ["A", "B", "C", "D"]  # any other target is a thing, such as the table
UNKNOWN = ""


class Gaze(DerivedStage):
    # The parts of a clip that `compute` uses. Its entry is recomputed when one of them changes.
    reads = ("id", "spans", "wearer")

    class Settings(DerivedStage.Settings):
        file: str  # a table with the columns meeting, person, start, end and target

    # The key holds the file's content in place of its path, so moving the file recomputes nothing.
    file_settings = ("file",)

    def files(self):
        return {"file": Path(self.settings.file)}

    def columns(self):
        return {"values": Column.of("float16", feature=6)}

    def load(self, runtime):
        self.looks = pd.read_csv(self.settings.file).sort_values("start")

    def compute(self, clip, upstream):
        meeting = clip.id.rpartition("-")[0]  # clips are named MEETING-WEARER
        looks = self.looks[self.looks.meeting == meeting]

        # Each speaker is a track, with a step for every frame in which they speak.
        for track, speaker in enumerate(clip.speakers):
            spoken = [frames_of(span.start_ms, span.end_ms) for span in clip.spans if span.speaker == speaker]
            frames = np.unique(np.concatenate(spoken))
            speakers_target = targets(looks[looks.person == speaker], frames)
            wearers_target = targets(looks[looks.person == clip.wearer], frames)

            at_wearer, at_person = speakers_target == clip.wearer, np.isin(speakers_target, PEOPLE)
            flags = np.column_stack(
                [
                    speakers_target != UNKNOWN,
                    at_wearer,
                    at_person & ~at_wearer,
                    (speakers_target != UNKNOWN) & ~at_person,
                    wearers_target != UNKNOWN,
                    wearers_target == speaker,
                ]
            )
            yield Steps(
                track=np.full(len(frames), track),
                time_s=frames / GRID_HZ,
                present=flags.any(axis=1),  # masked where neither person's gaze is known
                columns={"values": flags},
            )


def targets(looks, frames):
    """What one person looks at in the middle of each frame. `looks` is in order of time."""
    if looks.empty:
        return np.full(len(frames), UNKNOWN)
    times_s = (frames + 0.5) / GRID_HZ
    latest = looks.start.searchsorted(times_s, side="right") - 1  # the last look to have begun, or -1
    is_under_way = (latest >= 0) & (times_s < looks.end.to_numpy()[latest])
    return np.where(is_under_way, looks.target.to_numpy(str)[latest], UNKNOWN)
