"""Who looks at whom in each frame of speech, from AMI's gaze.csv. Clips are named MEETING-WEARER."""

from pathlib import Path

import numpy as np
import pandas as pd

from egocache.cache_schema.entry import Steps
from egocache.cache_schema.recipe import Column
from egocache.cache_schema.timing import GRID_HZ, frames_of
from egocache.pipeline.stage import DerivedStage


class Gaze(DerivedStage):
    reads, file_settings = ("id", "spans", "wearer"), ("file",)

    class Settings(DerivedStage.Settings):
        file: str  # columns: meeting, person, start, end, target

    def files(self):
        return {"file": Path(self.settings.file)}

    def columns(self):  # the speaker's gaze is: known, on the wearer, on another person, elsewhere;
        return {"values": Column.of("float16", feature=6)}  # the wearer's is: known, on the speaker

    def compute(self, clip, upstream):
        looks = pd.read_csv(self.settings.file).groupby("meeting").filter(lambda m: clip.id.startswith(f"{m.name}-"))
        for track, speaker in enumerate(clip.speakers):
            frames = np.unique(np.concatenate([frames_of(*span[1:]) for span in clip.spans if span.speaker == speaker]))
            own, back = (targets(looks[looks.person == who], frames) for who in (speaker, clip.wearer))
            known, on_wearer, on_person = own != "", own == clip.wearer, np.isin(own, list("ABCD"))
            flags = np.c_[known, on_wearer, on_person & ~on_wearer, known & ~on_person, back != "", back == speaker]
            yield Steps(np.full(len(frames), track), frames / GRID_HZ, present=flags.any(1), columns={"values": flags})


def targets(looks, frames):
    """What one person looks at in the middle of each frame; empty in the annotation's gaps."""
    looks, times_s = looks.sort_values("start"), (frames + 0.5) / GRID_HZ
    begun = looks.start.searchsorted(times_s, side="right")
    return np.where(times_s < np.r_[0, looks.end][begun], np.array(["", *looks.target])[begun], "")
