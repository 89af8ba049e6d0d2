"""Sealed groups: immutable Zarr v3 groups that list the size and checksum of each of their files.

Every array is one uncompressed chunk, which is its raw little-endian bytes. It can thus be written
as a stream and sliced with one system call, and it is still standard Zarr. Zarr reads a missing
chunk as zeros; here a missing, short or altered file raises `DamagedError`.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from numcodecs import VLenUTF8

from egocache.support.arrays import Array
from egocache.support.digests import digest_file, digest_json
from egocache.support.errors import DamagedError
from egocache.support.files import sync, write_json

METADATA = "zarr.json"
TEXT = "str"


def write_group(path: Path, attributes: Mapping[str, object] | None = None) -> None:
    """Create a plain group, or replace its attributes, atomically."""
    path.mkdir(exist_ok=True)
    write_json(path / METADATA, {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}})


def read_attributes(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / METADATA).read_bytes())["attributes"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path / METADATA} is missing or is not Zarr metadata") from error


def _chunk_of(name: str, dimension_count: int) -> str:
    return f"{name}/c" + ".0" * dimension_count


@dataclass
class _GrowingArray:
    dtype: str
    row_shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    length: int = 0
    texts: list[str] = field(default_factory=list)


class SealedWriter:
    """Builds a group in a new folder. Arrays grow along their first axis until `seal`."""

    def __init__(self, path: Path) -> None:
        path.mkdir()
        self.path = path
        self._arrays: dict[str, _GrowingArray] = {}

    def declare(self, name: str, dtype: str, dimensions: Sequence[str], row_shape: Sequence[int] = ()) -> None:
        (self.path / name).mkdir()
        self._arrays[name] = _GrowingArray(dtype, tuple(row_shape), tuple(dimensions))

    def append(self, name: str, rows: npt.ArrayLike) -> None:
        array = self._arrays[name]
        rows = np.asarray(rows, dtype=_in_memory(array.dtype))
        if not len(rows):
            return
        if rows.shape[1:] != array.row_shape:
            raise ValueError(f"'{name}' was declared with rows of shape {array.row_shape}, not {rows.shape[1:]}")
        array.length += len(rows)
        if array.dtype == TEXT:
            array.texts.extend(rows.ravel())
        else:
            with (self.path / _chunk_of(name, rows.ndim)).open("ab") as chunk:
                chunk.write(np.ascontiguousarray(rows).data)

    def add(self, name: str, dtype: str, dimensions: Sequence[str], values: npt.ArrayLike) -> None:
        """A whole array at once."""
        self.declare(name, dtype, dimensions, () if dtype == TEXT else np.shape(values)[1:])
        self.append(name, values)

    def seal(self, attributes: Mapping[str, object]) -> None:
        import zarr  # slow to import, and readers do without it

        arrays = {}
        for name, array in self._arrays.items():
            shape = (array.length, *array.row_shape)
            zarr.create_array(
                self.path / name,
                shape=shape,
                chunks=tuple(max(size, 1) for size in shape),
                dtype=str if array.dtype == TEXT else array.dtype,
                compressors=None,
                chunk_key_encoding={"name": "default", "separator": "."},
                dimension_names=array.dimensions,
                zarr_format=3,
            )
            if array.texts:
                encoded = VLenUTF8().encode(np.array(array.texts, dtype=object))
                (self.path / _chunk_of(name, len(shape))).write_bytes(encoded)
            arrays[name] = {"dtype": array.dtype, "shape": shape}
        files = {
            file.relative_to(self.path).as_posix(): [file.stat().st_size, digest_file(file)]
            for file in sorted(self.path.glob("*/*"))
        }
        for name in [*files, *arrays]:
            sync(self.path / name)
        sealed = {**attributes, "arrays": arrays, "files": files}
        write_group(self.path, {**sealed, "checksum": digest_json(sealed)})
        sync(self.path)


class SealedGroup:
    """Reads a sealed group. It holds no open file, so it is safe across forks and cheap to keep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.attributes = read_attributes(path)
        if self.attributes.pop("checksum", None) != digest_json(self.attributes):
            raise DamagedError(f"{path / METADATA} does not match its checksum")
        self._files: dict[str, list[Any]] = self.attributes.pop("files")
        self._layouts = {  # working these out at each read would cost more than the read
            name: (f"{path}/{_chunk_of(name, len(array['shape']))}", _in_memory(array["dtype"]), array["shape"])
            for name, array in self.attributes.pop("arrays").items()
        }
        self._texts: dict[str, Array] = {}  # decoded once, as a row of text cannot be found without its forerunners

    @classmethod
    def checked(cls, path: Path) -> Self:
        """Opens the group, and compares every byte with its checksum."""
        group = cls(path)
        group.check_sizes()
        for name, (_, checksum) in group._files.items():
            if digest_file(path / name) != checksum:
                raise DamagedError(f"{path / name} does not match its checksum")
        return group

    @property
    def size_bytes(self) -> int:
        return sum(size for size, _ in self._files.values())

    def check_sizes(self) -> None:
        """Finds deleted and truncated files without reading any."""
        for name, (size, _) in self._files.items():
            try:
                actual = (self.path / name).stat().st_size
            except FileNotFoundError:
                raise DamagedError(f"{self.path / name} is missing") from None
            if actual != size:
                raise DamagedError(f"{self.path / name} has {actual:,} bytes instead of {size:,}")

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Array:
        """Rows `start` to `stop` of an array."""
        chunk, dtype, (length, *row_shape) = self._layouts[name]
        rows = np.empty(((length if stop is None else stop) - start, *row_shape), dtype)
        if not rows.size:
            return rows
        try:
            if dtype.hasobject:
                if name not in self._texts:
                    self._texts[name] = VLenUTF8().decode(Path(chunk).read_bytes()).reshape(length, *row_shape)
                return self._texts[name][start:stop].copy()
            _read_into(rows, chunk, start * rows.strides[0])
        except FileNotFoundError:
            raise DamagedError(f"{chunk} is missing") from None
        return rows


def is_intact(path: Path) -> bool:
    try:
        SealedGroup.checked(path)
    except DamagedError:
        return False
    return True


def _read_into(rows: Array, path: str, offset_bytes: int) -> None:
    """Plain system calls: a file object would cost as much as copying an utterance."""
    descriptor, rest = os.open(path, os.O_RDONLY), rows.ravel().view(np.uint8).data
    try:
        while rest:  # one call reads 2 GB at most
            if not (count := os.preadv(descriptor, [rest[: 1 << 30]], offset_bytes)):
                raise DamagedError(f"{path} is truncated")
            rest, offset_bytes = rest[count:], offset_bytes + count
    finally:
        os.close(descriptor)


def _in_memory(dtype: str) -> np.dtype[Any]:
    return np.dtype(object) if dtype == TEXT else np.dtype(dtype).newbyteorder("<")
