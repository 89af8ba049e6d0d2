"""Computes the entries that a cache lacks. Start at `extract.py`.

Planning: a `request` goes to the `planner`, which makes one `job` for each clip. For that, `resolution` picks the
recipes, `graph` and `defaults` give each stage its settings, and `detectors` supplies missing boxes and utterances.
Running: `engines` hands each job to the `runner`, which decodes a clip once, in a `face_pass` and an `audio_pass`.
"""
