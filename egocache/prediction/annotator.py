from egocache.prediction.rendering import Annotator as Annotator
