from egocache.pipeline.stage.face import ParticipantSettings as ParticipantSettings
from egocache.pipeline.stage.face import ParticipantStage as ParticipantStage
