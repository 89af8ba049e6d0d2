"""The files of the models that come inside packages, as a stage's `files` names them."""

from egocache.pipeline.backbones.weights import MTCNN, SILERO_VAD

vad_files = SILERO_VAD.files
mtcnn_files = MTCNN.files
