"""Opens a media file, and reads its packets on the timeline that a player gives them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition, Stream

from egocache.support.errors import MediaError

_RESTART_S = 0.3  # a stream that goes back further than this has started again
_LEAP_S = 10  # in a transport stream, a longer gap is a change of clock, as FFmpeg's own tools assume


@contextmanager
def open_file(path: Path) -> Iterator[InputContainer]:
    """Opens a file. FFmpeg's errors, here or inside the block, become a `MediaError` that names it."""
    if not path.is_file():
        raise MediaError(f"{path} does not exist. Put it back, or ingest the dataset from where it is now.")
    if not path.stat().st_size:
        raise MediaError(f"{path} is empty. Copy or download it again.")
    try:
        # A playlist posing as a video must not make FFmpeg open network addresses.
        with av.open(path, container_options={"protocol_whitelist": "file"}, metadata_errors="replace") as file:
            if not (file.streams.video or file.streams.audio):
                raise MediaError(f"{path} has neither picture nor sound. Copy or download it again.")
            yield file
    except av.FFmpegError as error:
        cause = f"{path} is damaged or is not a video ({error.strerror})"
        raise MediaError(f"{cause}. Copy or download it again.") from None


def picture_stream(container: InputContainer) -> av.VideoStream | None:
    """The stream that a player would show. Cover art is not one."""
    stream = container.streams.best("video")
    if isinstance(stream, av.VideoStream) and not stream.disposition & Disposition.attached_pic:
        return stream
    return None


def read_packets(container: InputContainer, *streams: Stream) -> Iterator["av.Packet[Any]"]:
    """The packets of these streams (by default, of all), up to the file's end or the place where it was cut off."""
    # PyAV raises IndexError at the end of a transport stream in which a new stream has appeared.
    with suppress(av.InvalidDataError, IndexError):
        yield from (packet for packet in container.demux(*streams) if packet.size)


def try_decoding(stream: Any, packet: "av.Packet[Any] | None") -> list[Any] | None:
    """The frames that are ready after this packet, or None if the decoder rejects it. No packet flushes the decoder."""
    try:
        return list(stream.decode(packet))
    except av.FFmpegError:
        return None


def is_bad(frames: list[Any] | None) -> bool:
    return frames is None or any(frame.is_corrupt for frame in frames)


class Timeline:
    """Shifts timestamps so that each of a file's joined parts follows the one before.

    The first stream to reach a join decides the shift. The others take it over, and so stay in step.
    """

    def __init__(self, container: InputContainer) -> None:
        self.joins_s: dict[int, list[float]] = defaultdict(list)  # by stream, when each later part begins
        self._longest_gap_s = _LEAP_S if Flags.ts_discont in Flags(container.format.flags) else math.inf
        self._newest_shift_s = 0.0
        self._shift_s: dict[int, float] = defaultdict(float)  # this and the next two are by stream
        self._latest_s: dict[int, float] = {}
        self._end_s: dict[int, float] = {}

    @property
    def end_s(self) -> float:
        """When the packets that were read so far end."""
        return max(self._end_s.values(), default=0)

    def follow(self, packets: Iterable["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
        """The same packets with shifted timestamps. They must be all of the file's, from its start."""
        for packet in packets:
            if packet.dts is not None and packet.stream.type in ("video", "audio"):
                self._shift(packet, packet.dts, float(packet.time_base))
            yield packet

    def _shift(self, packet: "av.Packet[Any]", dts: int, tick_s: float) -> None:
        stream, stored_s = packet.stream_index, dts * tick_s
        is_join = stream in self._latest_s and not self._continues(stream, stored_s + self._shift_s[stream])
        if is_join:
            is_shift_known = self._newest_shift_s != self._shift_s[stream]
            if not (is_shift_known and self._continues(stream, stored_s + self._newest_shift_s, slack_s=1)):
                self._newest_shift_s = max(self._end_s[stream], self.end_s - 1) - stored_s
            self._shift_s[stream] = self._newest_shift_s
        self._latest_s[stream] = stored_s + self._shift_s[stream]
        self._end_s[stream] = self._latest_s[stream] + (packet.duration or 0) * tick_s
        ticks = round(self._shift_s[stream] / tick_s)
        packet.dts = dts + ticks
        if packet.pts is not None:
            is_from_next_part = abs(packet.pts - dts) * tick_s > self._longest_gap_s  # as FFmpeg's guess can be
            packet.pts = ticks + (dts + (packet.duration or 0) if is_from_next_part else packet.pts)
        if is_join:
            self.joins_s[stream].append((packet.pts or packet.dts) * tick_s)

    def _continues(self, stream: int, time_s: float, slack_s: float = _RESTART_S) -> bool:
        return self._latest_s[stream] - slack_s <= time_s <= self.end_s + self._longest_gap_s
