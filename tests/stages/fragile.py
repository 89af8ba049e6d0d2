"""A stage that kills its process once for each file in the folder `$EGOCACHE_TEST_FUSES`."""

import os
import signal
from pathlib import Path

import numpy as np

from egocache.cache_schema.recipe import Column
from egocache.pipeline.stage import AudioStage


class Fragile(AudioStage):
    def columns(self):
        return {"values": Column.of("float32", feature=1)}

    def load(self, runtime):
        self.fuses = Path(os.environ["EGOCACHE_TEST_FUSES"])
        with self.fuses.with_suffix(".loads").open("a") as loads:
            print(os.getpid(), file=loads)

    def encode(self, speech):
        for fuse in self.fuses.iterdir():
            try:
                fuse.unlink()
            except FileNotFoundError:
                continue
            os.kill(os.getpid(), signal.SIGKILL)
        return [{"values": np.array(each.waveform[::320, None])} for each in speech]
