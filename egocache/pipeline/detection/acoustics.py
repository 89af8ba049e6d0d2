from egocache.pipeline.detection.speech import level_and_cepstrum as level_and_cepstrum
