"""An export to HDF5 never loses a file, and leaves nothing behind when it cannot finish."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
from support import CHEAP, Dataset

import egocache
from egocache.support.errors import InputError

# A limit on the size of files makes writes fail as on a full disk. HDF5 could crash, so this is a process of its own.
EXPORT_WITH_LITTLE_ROOM = f"""
import resource, sys, egocache
from egocache.support.errors import EgocacheError

for room_bytes in range(0, int(sys.argv[1]), 1500):
    resource.setrlimit({resource.RLIMIT_FSIZE}, (room_bytes, resource.RLIM_INFINITY))
    try:
        egocache.export("out/features.h5")
    except EgocacheError as error:
        print(error)
"""
EXPORT_AND_DIE = """
import os, egocache
from egocache.cache_schema.entry import Entry

Entry.read = lambda *_: os.kill(os.getpid(), 9)
egocache.export("out/features.h5")
"""


def test_a_full_disk_is_a_plain_error_at_any_moment_and_keeps_the_earlier_export(cache):
    earlier = Path(egocache.export("out/features.h5").path).read_bytes()
    command = [sys.executable, "-c", EXPORT_WITH_LITTLE_ROOM, str(len(earlier))]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Cannot write out/features.h5: File too large") == len(range(0, len(earlier), 1500))
    assert [path.read_bytes() for path in Path("out").iterdir()] == [earlier]


def test_the_next_export_removes_what_a_killed_one_left(cache):
    assert subprocess.run([sys.executable, "-c", EXPORT_AND_DIE], check=False).returncode == -signal.SIGKILL
    assert [path.suffix for path in Path("out").iterdir()] == [".partial"]
    egocache.export("out/features.h5")
    assert [path.name for path in Path("out").iterdir()] == ["features.h5"]


def test_an_export_replaces_only_its_own_unedited_file(cache):
    for _ in range(2):
        egocache.export("features.h5")
    egocache.extract(Dataset(Path("other data"), clip_count=1).folder, stages=CHEAP[:1], cache="other")
    with pytest.raises(InputError, match="not replaced"):
        egocache.export("features.h5", cache="other")
    with h5py.File("features.h5", "a") as file:
        file["mine"] = [1, 2, 3]
    with pytest.raises(InputError, match="not replaced"):
        egocache.export("features.h5")
    with h5py.File("features.h5") as file:
        assert file["mine"][:].tolist() == [1, 2, 3]
