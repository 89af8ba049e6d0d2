from egocache.pipeline.detection.turns import name_faces as name_faces
from egocache.pipeline.detection.turns import speech_of as speech_of
