"""Finding faces, speech and speakers in clips that come without boxes or utterances."""
