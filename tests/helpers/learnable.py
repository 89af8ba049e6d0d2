"""A generated dataset whose label needs both sound and picture: positives are loud and bright."""

import numpy as np
from support import CHEAP, flat, still_boxes, write_tables, write_video

import egocache
from egocache.heads.training import loop


def build(folder, train_clips=7, val_clips=2, utterances_per_clip=12):
    rng = np.random.default_rng(0)
    clips, utterances, boxes = [], [], []
    for index in range(train_clips + val_clips):
        name = f"clip{index}"
        is_loud, is_bright = rng.random((2, utterances_per_clip)) < 0.65
        pictures = [(t / 2, flat(60 + 120 * bright + rng.integers(20))) for t, bright in enumerate(is_bright)]
        sound = np.concatenate([rng.normal(0, 0.2 if loud else 0.05, 24000) for loud in is_loud])
        write_video(folder / f"data/{name}.mp4", pictures, [(0, sound)])
        clips.append({"clip": name, "media": f"{name}.mp4", "split": "train" if index < train_clips else "val"})
        for t, label in enumerate(is_loud & is_bright):
            times = {"start": t / 2 + 0.05, "end": t / 2 + rng.integers(20, 45) / 100}
            utterances.append({"clip": name, "speaker": "a", **times, "label": int(label)})
        utterances.append({"clip": name, "speaker": "-1", "start": 1, "end": 1.2, "label": 0})
        boxes += still_boxes(name, 0, utterances_per_clip / 2 - 0.5)
    egocache.extract(write_tables(folder / "data", clips, utterances, boxes), stages=CHEAP, cache=folder / "cache")
    return folder / "cache"


def interrupt_in_round(monkeypatch, index):
    """As if the user pressed Ctrl-C when that round had been trained, and not yet saved."""
    train_round = loop.train_round

    def interrupted(learner, current):
        loss = train_round(learner, current)
        if current == index:
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr(loop, "train_round", interrupted)
