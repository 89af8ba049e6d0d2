"""Small recordings as devices save them, written with PyAV."""

from fractions import Fraction

import av
import numpy as np

RATE_HZ = 48_000


def numbered(count, first=0):
    """Grey pictures whose left half tells the tens of their number, and whose right half the units."""
    levels = [20 + 20 * np.array(divmod(number, 10), np.uint8) for number in range(first, first + count)]
    return [np.broadcast_to(halves.repeat(32)[:, None], (48, 64, 3)) for halves in levels]


def numbers_of(pictures):
    def number(picture):
        tens, units = (round((half.mean() - 20) / 20) for half in np.hsplit(picture, 2))
        return 10 * tens + units

    return [None if picture is None else number(picture) for picture in pictures]


def tone(start_s, end_s, seconds, hz=700):
    times_s = np.arange(round(seconds * RATE_HZ)) / RATE_HZ
    return 0.3 * np.sin(2 * np.pi * hz * times_s) * ((start_s <= times_s) & (times_s < end_s))


def write_recording(
    path, pictures=(), tracks=(), *, video="libx264", audio="pcm_s16le", rate_hz=30, start_s=0, prepare=None, **options
):
    """`tracks` are arrays [channel, sample] or [sample], or pairs of one and its layout's name.

    `prepare(file)` may change the streams before anything is written. `options` go to the picture's encoder.
    """
    with av.open(path, "w") as file:
        timed = []
        if len(pictures):
            usual = {"crf": "8", "g": "15"} if video.startswith("lib") else {"b": "5M", "qmax": "2"}
            stream = file.add_stream(video, rate_hz, usual | options)
            stream.height, stream.width = pictures[0].shape[:2]
            stream.pix_fmt = "yuvj420p" if video == "mjpeg" else "yuv420p"
            for number, picture in enumerate(pictures):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
                frame.pts, frame.time_base = round(start_s * rate_hz) + number, Fraction(1, rate_hz)
                timed.append((stream, frame))
        for track in tracks:
            samples, layout = track if isinstance(track, tuple) else (track, None)
            samples = np.atleast_2d(samples).astype(np.float32)
            layout = layout or {1: "mono", 2: "stereo"}.get(len(samples), f"{len(samples)} channels")
            stream = file.add_stream(audio, RATE_HZ, layout=layout)
            for start in range(0, samples.shape[1], 1024):
                frame = av.AudioFrame.from_ndarray(samples[:, start : start + 1024].T.reshape(1, -1), "flt", layout)
                frame.pts, frame.time_base = round(start_s * RATE_HZ) + start, Fraction(1, RATE_HZ)
                frame.sample_rate = RATE_HZ
                timed.append((stream, frame))
        if prepare:
            prepare(file)
        for stream, frame in sorted(timed, key=lambda pair: pair[1].time):
            file.mux(stream.encode(frame))
        for stream in file.streams:
            file.mux(stream.encode(None))
    return path


def zero_packets(path, kind, is_chosen):
    """Overwrites the video or audio packets for which `is_chosen(number, packet)` holds. Returns their times."""
    with av.open(path) as file:
        packets = [packet for packet in file.demux(**{kind: 0}) if packet.size]
        chosen = [(p.pos, p.size, float(p.pts * p.time_base)) for n, p in enumerate(packets) if is_chosen(n, p)]
    content = bytearray(path.read_bytes())
    for position, size, _ in chosen:
        content[position : position + size] = bytes(size)
    path.write_bytes(content)
    return [time_s for *_, time_s in chosen]
