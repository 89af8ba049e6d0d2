import os
import shutil

import pytest
from hypothesis import settings
from support import CHEAP, Dataset

import egocache

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["EGOCACHE_DOWNLOADS"] = "hub"


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    """What egocache remembers for its user, such as the receipts of outputs, starts empty."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Defaults such as ./cache and runs/ land in the test's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EGOCACHE_CACHE", raising=False)


@pytest.fixture
def dataset(tmp_path):
    return Dataset(tmp_path / "data")


@pytest.fixture
def cache(dataset, tmp_path):
    """The path of a cache with the cheap stages of `dataset`."""
    report = egocache.extract(dataset.folder, stages=CHEAP, cache=tmp_path / "cache")
    assert (report.computed, report.failed) == (9, 0), report
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def _learnable(tmp_path_factory):
    from learnable import build

    return build(tmp_path_factory.mktemp("learnable"))


@pytest.fixture
def learnable(_learnable, tmp_path):
    """./cache, with cheap stages on a dataset in which positives are both loud and bright."""
    return shutil.copytree(_learnable, tmp_path / "cache")
