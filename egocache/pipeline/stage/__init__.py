"""What a stage is. Subclass `FaceStage`, `AudioStage`, `DerivedStage` or `DetectionStage` in a file named after it.

The pipeline does the rest: keys, decoding, batching, masks and the commit. Keep the file cheap to
import, and load torch and weights in `load`, which is called only when there is work to do.
"""

from egocache.pipeline.stage.audio import AudioSettings, AudioStage, Speech, UtteranceStage
from egocache.pipeline.stage.base import DerivedStage, Stage
from egocache.pipeline.stage.detection import BOX_COLUMNS, Detection, DetectionStage
from egocache.pipeline.stage.face import FaceSettings, FaceStage, ParticipantSettings, ParticipantStage
from egocache.support.markers import Exact, FullPrecision, Precision

__all__ = ["AudioStage", "DerivedStage", "DetectionStage", "FaceStage", "ParticipantStage", "Stage", "UtteranceStage"]
__all__ += ["AudioSettings", "Exact", "FaceSettings", "FullPrecision", "ParticipantSettings", "Precision"]  # settings
__all__ += ["BOX_COLUMNS", "Detection", "Speech"]  # what stages get and give
