"""A clip's pictures: people in a plain room, who at times hold a board in front of their face."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageChops, ImageDraw, ImageOps
from scipy.ndimage import distance_transform_edt

from demo_sample import head
from demo_sample.plan import FRAME_RATE_HZ, Clip
from demo_sample.speech import Waveform

Series = npt.NDArray[np.float64]  # one value per frame
Colour = tuple[int, ...]

WIDTH_PX = 480
HEIGHT_PX = 270
WIDEST_JAW_DROP_PX = 4  # any wider and MTCNN starts to doubt a turned face


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Actor:
    """How one visible person looks and moves."""

    scale: float
    tint: Colour
    shirt: Colour
    board: Colour
    x_px: Series
    y_px: Series
    yaw_deg: Series
    roll_deg: Series
    jaw_drop_px: Series
    hidden: npt.NDArray[np.bool_]

    def face_box(self, frame_index: int) -> Box:
        yaw_rad = np.radians(self.yaw_deg[frame_index])
        centre_x = self.x_px[frame_index] + self.scale * head.FACE_DEPTH_PX * np.sin(yaw_rad)
        centre_y = self.y_px[frame_index]
        width, height = self.scale * head.FACE_WIDTH_PX, self.scale * head.FACE_HEIGHT_PX
        return Box(round(centre_x - width / 2), round(centre_y - height / 2), round(width), round(height))


def cast(clip: Clip, loudness: Waveform, rng: np.random.Generator) -> dict[str, Actor]:
    """An actor for each visible person, by id."""
    places_px = [240 + rng.uniform(-90, 90)] if len(clip.visible_ids) == 1 else rng.permutation([125, 355])
    return {
        person_id: _actor(clip, person_id, place_px, loudness, rng)
        for person_id, place_px in zip(clip.visible_ids, places_px, strict=True)
    }


def film(actors: dict[str, Actor], frame_count: int, rng: np.random.Generator) -> Iterator[Image.Image]:
    room = _room(rng)
    for frame_index in range(frame_count):
        picture = room.copy()
        for actor in actors.values():
            _draw_body(picture, actor, frame_index)
            _draw_head(picture, actor, frame_index)
            if actor.hidden[frame_index]:
                _draw_board(picture, actor, frame_index)
        yield picture


def _actor(clip: Clip, person_id: str, place_px: float, loudness: Waveform, rng: np.random.Generator) -> Actor:
    speaking = np.zeros(clip.frame_count, dtype=bool)
    hidden = np.zeros(clip.frame_count, dtype=bool)
    yaw_deg = np.zeros(clip.frame_count)
    for utterance in clip.said_by(person_id):
        speaking[utterance.frames] = True
        hidden[utterance.hidden_frames] = True
        yaw_deg[utterance.frames] = utterance.yaw_deg
    # The head holds its pose through each utterance and turns in between.
    yaw_deg = np.interp(range(clip.frame_count), np.flatnonzero(speaking), yaw_deg[speaking])
    return Actor(
        scale=rng.uniform(0.86, 1.03),
        tint=_colour(228, 256, rng),
        shirt=_colour(30, 150, rng),
        board=_colour(90, 220, rng),
        x_px=place_px + _sway(10, clip.frame_count, rng),
        y_px=rng.uniform(120, 145) + _sway(4, clip.frame_count, rng),
        yaw_deg=yaw_deg + _sway(1, clip.frame_count, rng),
        roll_deg=rng.uniform(-3, 3) + _sway(4, clip.frame_count, rng),
        jaw_drop_px=WIDEST_JAW_DROP_PX * loudness * speaking,
        hidden=hidden,
    )


def _sway(amplitude: float, frame_count: int, rng: np.random.Generator) -> Series:
    period_frames = rng.uniform(5, 10) * FRAME_RATE_HZ
    return amplitude * np.sin(2 * np.pi * (np.arange(frame_count) / period_frames + rng.random()))


def _colour(darkest: int, brightest: int, rng: np.random.Generator) -> Colour:
    return tuple(rng.integers(darkest, brightest, size=3).tolist())


def _room(rng: np.random.Generator) -> Image.Image:
    shading = Image.linear_gradient("L").resize((WIDTH_PX, HEIGHT_PX))
    room = ImageOps.colorize(shading, black=_colour(175, 225, rng), white=_colour(120, 160, rng))
    x, y = rng.uniform(20, 340), rng.uniform(15, 50)
    ImageDraw.Draw(room).rectangle((x, y, x + 120, y + 90), fill=(195, 220, 240), outline="white", width=5)
    return room


def _draw_body(picture: Image.Image, actor: Actor, frame_index: int) -> None:
    neck = tuple(skin * tint // 255 for skin, tint in zip((205, 170, 140), actor.tint, strict=True))
    draw = ImageDraw.Draw(picture)
    draw.ellipse(_placed((-100, 62, 100, 300), actor, frame_index), fill=actor.shirt)
    draw.ellipse(_placed((-32, -20, 32, 82), actor, frame_index), fill=neck)


def _draw_head(picture: Image.Image, actor: Actor, frame_index: int) -> None:
    image = head.draw_head(round(actor.yaw_deg[frame_index]), round(actor.jaw_drop_px[frame_index]))
    image = ImageChops.multiply(image, Image.new("RGBA", image.size, actor.tint))
    image = image.rotate(actor.roll_deg[frame_index], Image.Resampling.BILINEAR)
    radius_px = round(actor.scale * head.RADIUS_PX)
    image = image.resize((2 * radius_px, 2 * radius_px), Image.Resampling.BICUBIC)
    corner = (round(actor.x_px[frame_index]) - radius_px, round(actor.y_px[frame_index]) - radius_px)
    picture.paste(image, corner, mask=image)


def _draw_board(picture: Image.Image, actor: Actor, frame_index: int) -> None:
    # The board rises and falls within the hidden frames, covering the eyes in all of them.
    frames_to_visible = distance_transform_edt(actor.hidden)[frame_index]
    top = np.interp(frames_to_visible, [1, 4], [-45, -85])
    corners = _placed((-85, top, 85, top + 190), actor, frame_index)
    ImageDraw.Draw(picture).rounded_rectangle(corners, radius=6, fill=actor.board, outline="dimgray", width=2)


def _placed(corners: tuple[float, float, float, float], actor: Actor, frame_index: int) -> list[int]:
    """A rectangle in the head's coordinates, moved into the picture's."""
    origin = (actor.x_px[frame_index], actor.y_px[frame_index]) * 2
    return [round(at) + round(actor.scale * offset) for at, offset in zip(origin, corners, strict=True)]
