"""Where a cache can be, and who can write to it."""

import errno
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import STAGE_FILES, Dataset

import egocache
from egocache.cache_schema.upkeep.garbage import protect
from egocache.support.errors import EgocacheError, InputError

GROUP, ANN, BOB = 60_000, 60_001, 60_002
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


@pytest.mark.parametrize("url", ["s3://bucket/x", "gs://key:secret@bucket/x?token=secret", Path("s3://bucket/x")])
def test_a_url_is_not_taken_for_a_folder(dataset, url):
    for command in lambda: egocache.ingest(dataset.folder, cache=url), lambda: egocache.open(url):
        with pytest.raises(InputError, match=r"not a URL.*egocache pull") as refusal:
            command()
        assert "secret" not in str(refusal.value)
    assert [path.name for path in Path().iterdir()] == ["data"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_named(dataset, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(EgocacheError, match=r"cache.* does not support file locks \(flock\)"):
        egocache.ingest(dataset.folder)


@pytest.fixture
def lab(monkeypatch):
    """A dataset and a stage in a folder that every user can reach, as pytest's own is private."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.chdir(folder)
        monkeypatch.setenv("XDG_STATE_HOME", folder)
        Path().chmod(0o755)
        shutil.copy(STAGE_FILES["colour"], "colour.py")
        dataset = Dataset(Path("data").absolute(), clip_count=1)
        egocache.extract("data", stages=["colour.py"], cache="warm-up")  # imports all that the users will need
        yield dataset


def act_as(user, action):
    """With a private umask, and a group of their own beside the shared one."""
    groups, umask = os.getgroups(), os.umask(0o077)
    try:
        os.setgroups([GROUP])
        os.setegid(user)
        os.seteuid(user)
        action()
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)
        os.umask(umask)


def extract(offset):
    report = egocache.extract("data", stages=["colour.py"], settings={"colour.offset": offset})
    assert (report.computed, report.failed) == (1, 0), report


@as_root
@pytest.mark.parametrize("mode", [0o2770, 0o770])
def test_two_users_write_to_one_group_owned_cache(lab, mode):
    def tidy():
        assert egocache.gc(delete=True, remove=list(egocache.gc(old_recipes=True).spared)).items
        assert egocache.verify().damaged == []

    Path("cache").mkdir()
    os.chown("cache", ANN, GROUP)
    Path("cache").chmod(mode)
    act_as(ANN, lambda: extract(0))
    act_as(BOB, lambda: extract(1))
    act_as(BOB, lambda: protect(egocache.open(), Path("run"), [egocache.open().recipe("colour")]))
    lab.add_clip()
    lab.save()
    act_as(ANN, lambda: extract(1))
    act_as(BOB, tidy)
    assert len(egocache.status().recipes) == 1


@pytest.mark.parametrize("mode", [0o750, 0o770, 0o705])
def test_old_recipes_are_spared_where_a_colleague_may_have_trained_unrecorded(lab, mode):
    extract(0)
    old = egocache.open().recipe("colour").name
    extract(1)
    Path("cache").chmod(mode)
    assert list(egocache.gc(delete=True, old_recipes=True).spared) == [old]
    assert len(egocache.status().recipes) == 2
    Path("cache").chmod(0o700)
    egocache.gc(delete=True, old_recipes=True)
    assert len(egocache.status().recipes) == 1
