"""Plain videos: each file is a clip. What no annotation file beside it gives is left to detection."""

import unicodedata
from collections import Counter
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from egocache.cache_schema.clip import Media
from egocache.cache_schema.timing import LONGEST_CLIP_S
from egocache.pipeline.media.container import open_media
from egocache.pipeline.sources import annotation_files, checks, folders
from egocache.pipeline.sources.base import Reading, SourceClip
from egocache.pipeline.sources.folders import SOUND_SUFFIXES, VIDEO_SUFFIXES
from egocache.support.digests import digest_json
from egocache.support.errors import InputError, MediaError
from egocache.support.recordings.survey import Survey, survey
from egocache.support.terminal import log, progress, some

RENDERED = "Annotated by egocache"  # the comment in a video that `predict` drew on


def read_videos(
    path: Path, *, box_only: bool = False, rotation_deg: int = 0, needs_speakers: bool = False
) -> Reading | None:
    """A clip for the file, or for each video below the folder (each sound file if it has no video). None if none.

    An annotation file stands for the recording that it is named after. With `needs_speakers`, subtitles alone are
    not read, as one cue may hold the speech of several people.
    """
    path, dropped = path.absolute(), Counter[str]()
    files = list(folders.files_below(path)) if path.is_dir() else _named_recordings(path)
    sounds = [file for file in files if file.suffix.lower() in SOUND_SUFFIXES]
    if not (recordings := [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES] or sounds):
        for reason, unread in folders.left_out(files, [], "").items():
            log.warning("Left out %s: %s.", some(list(map(str, unread))), reason)
        return None
    surveys, unusable = _usable(recordings)
    # A rendering would bring the same speech in again, under a new digest.
    renderings = [file for file in surveys if path.is_dir() and _is_rendering(file)]
    surveys = {file: found for file, found in surveys.items() if file not in renderings}
    _refuse_separate_sound(surveys, sounds)

    clips, used = [], [*recordings]
    for file, beside in annotation_files.beside(list(surveys)).items():
        # The id keeps the suffix, since a spreadsheet would turn a bare 0001 into a number.
        name = unicodedata.normalize("NFC", file.name).strip()
        media = Media(path=str(file.resolve()), box_only=box_only, rotation_deg=rotation_deg)
        clip = SourceClip(name, "", name, "", media, [], depends_on=[*beside, *annotation_files.expected_beside(file)])
        has_turns = any(other.suffix.lower() not in annotation_files.SUBTITLE_SUFFIXES for other in beside)
        clip = annotation_files.annotated(clip, beside if has_turns or not needs_speakers else [], file, "", dropped)
        checks.check_people([clip], some(list(map(str, beside))))
        is_labelled = any(utterance.label is not None for utterance in clip.utterances)
        clips.append(replace(clip, split="train" if is_labelled else "", detectable=("faces", *clip.detectable)))
        used += beside
    left_out = folders.left_out(files, used, sounds="sound files beside videos")
    left_out |= {"files that cannot be used": unusable, "videos that predict rendered": renderings}
    return Reading(path, clips, +dropped, left_out={reason: own for reason, own in left_out.items() if own})


def _is_rendering(path: Path) -> bool:
    with open_media(Media(path=str(path))) as container:
        return container.metadata.get("comment") == RENDERED


def free_id(wanted: str, path: str, taken: Container[str]) -> str:
    """Files of one name in different folders are told apart by a digest of the path."""
    candidates = [wanted, *(f"{wanted}~{digest_json(path)[:length]}" for length in (4, 8, 32))]
    return next((candidate for candidate in candidates if candidate not in taken), candidates[-1])


def _named_recordings(path: Path) -> list[Path]:
    if not annotation_files.is_annotation_file(path):
        return [path]
    siblings = [f for f in sorted(path.parent.iterdir()) if f.suffix.lower() in VIDEO_SUFFIXES | SOUND_SUFFIXES]
    if annotated := [file for file, beside in annotation_files.beside(siblings).items() if path in beside]:
        return annotated
    raise InputError(f"{path} has no recording of its name beside it. Rename it, or pair the two in clips.csv.")


def _usable(recordings: list[Path]) -> tuple[dict[Path, Survey], list[Path]]:
    """What each good file holds, and the other files. It is an error if there is no good one."""
    surveys, errors = {}, {}
    with progress("Looking at recordings", len(recordings), "files") as advance:
        for file in recordings:
            try:
                str(file.resolve()).encode()
                if (found := survey(file)).duration_s > LONGEST_CLIP_S:
                    raise MediaError(f"{file} is over {LONGEST_CLIP_S // 3600} hours long. Cut it into parts.")
                surveys[file] = found
            except MediaError as error:
                errors[file] = str(error)
            except UnicodeEncodeError:
                errors[file] = f"The path {str(file)!a} is not UTF-8 text. Rename the file."
            advance(1)
    if not surveys:
        raise InputError(errors[recordings[0]])
    for cause in errors.values():
        log.warning("Left out: %s", cause)
    return surveys, list(errors)


def _refuse_separate_sound(surveys: dict[Path, Survey], sound_files: list[Path]) -> None:
    """Eye trackers and some cameras save a silent video and its sound apart. As two clips, each would be useless."""
    videos = {file: found.sound_track_count for file, found in surveys.items() if found.has_picture}
    sounds = [*sound_files, *(file for file in surveys if file not in videos)]
    by_name, by_folder = {file.with_suffix(""): file for file in sounds}, {file.parent: file for file in sounds}
    for video in (file for file, track_count in videos.items() if track_count):
        by_folder.pop(video.parent, None)  # beside videos that have sound, only a namesake is suspect
    for video in (file for file, track_count in videos.items() if not track_count):
        if sound := by_name.get(video.with_suffix("")) or by_folder.get(video.parent):
            raise InputError(
                f"{video} has no sound, and {sound.name} beside it has no picture. If they are one recording, "
                f"pair them with the `audio` column of a clips.csv there (and `audio_offset`, if they start apart):\n"
                f"clip,media,audio\n{video.stem},{video.name},{sound.name}\n"
                "If they are not, ingest the files by name."
            )
