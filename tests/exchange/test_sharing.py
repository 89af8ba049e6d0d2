"""`push` and `pull`, with folders and with a real S3 server on loopback."""

import json
import logging
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import boto3
import pytest
from learnable import build
from moto.server import ThreadedMotoServer
from support import CHEAP, CHEAP_INPUTS, Dataset, snapshot

import egocache
from egocache.api.sharing import pull, push
from egocache.exchange.bucket import Bucket
from egocache.support.digests import digest_json
from egocache.support.errors import DamagedError, EgocacheError, InputError

SECRET = "dummy-secret-that-must-not-show"
# Dies after it has read a given number of files, while another thread is in the middle of an entry.
KILLED = """
import itertools, os, sys
import egocache
from egocache.exchange import bucket, transfer

source = transfer.Folder if sys.argv[1] == "push" else bucket.Bucket
calls, download = itertools.count(), source.download
source.download = lambda *call: download(*call) if next(calls) < int(sys.argv[4]) else os.kill(os.getpid(), 9)
transfer.THREADS = 2
getattr(egocache, sys.argv[1])(sys.argv[2], cache=sys.argv[3])
"""


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(autouse=True)
def _credentials(endpoint, monkeypatch):
    """Every test has dummy credentials and our own server, so that no library looks anywhere else."""
    variables = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": SECRET}
    variables |= {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
    variables |= {"CONFIG_FILE": "aws-config", "SHARED_CREDENTIALS_FILE": "aws-credentials"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    for name in "AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "AWS_SKIP_SIGNATURE":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bucket(_credentials):
    return boto3.Session().resource("s3").create_bucket(Bucket=uuid.uuid4().hex)


@pytest.fixture
def s3(bucket):
    return f"s3://{bucket.name}/lab/cache"


@pytest.fixture(params=["s3", "file"])
def url(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else (tmp_path / "a share").as_uri()


in_a_folder = pytest.mark.parametrize("url", ["file"], indirect=True)  # far quicker than the S3 server


def keys(bucket, ending):
    return [each.key for each in bucket.objects.all() if each.key.endswith(ending)]


def labels(cache):
    return egocache.open(cache).utterances.label.fillna(-1).tolist()


@in_a_folder
def test_a_pulled_cache_gives_the_same_scores_after_the_original_and_its_dataset_are_deleted(url, tmp_path):
    (original := tmp_path / "original").mkdir()
    settings = {**CHEAP_INPUTS, "epochs": 1, "cross_layers": 1, "width": 16}
    expected = egocache.train_head("egoadapt", out="run", settings=settings, cache=(cache := build(original))).val
    push(url, cache=cache)
    shutil.rmtree(original)
    pull(url, cache="pulled")
    scores = egocache.evaluate("run", cache="pulled")
    assert (scores.map, scores.accuracy) == (expected.map, expected.accuracy)
    assert egocache.verify("pulled").damaged == []


def test_only_what_is_missing_is_copied_by_stage_and_split(url, dataset):
    dataset.clips[2]["split"] = "val"
    egocache.extract(dataset.save(), stages=CHEAP)
    first = push(url, stages=["loudness"], splits=["val"])
    assert (first.copied, first.reused) == (2, 0)  # one entry, and the boxes that all clips share
    assert pull(url, cache="pulled").copied == 2
    assert egocache.open("pulled").stages == ["loudness"]
    assert [(each.copied, each.reused) for each in (push(url), push(url))] == [(8, 2), (0, 10)]
    assert pull(url, stages=["grey"], cache="pulled").copied == 6  # with its upstream
    assert pull(url, cache="pulled").copied == 2
    assert snapshot("pulled") == snapshot("cache")
    for wrong in {"stages": ["gray"]}, {"splits": ["trian"]}:
        with pytest.raises(InputError, match=r"no .gray. features|Did you mean .train"):
            pull(url, cache="pulled", **wrong)


def test_a_killed_transfer_shows_readers_nothing_and_is_resumed(s3, cache):
    def kill(command, cache, after_files):
        arguments = [sys.executable, "-c", KILLED, command, s3, cache, str(after_files)]
        assert subprocess.run(arguments, check=False).returncode == -signal.SIGKILL

    kill("push", cache, 80)
    with pytest.raises(InputError, match="interrupted"):
        pull(s3, cache="pulled")
    assert 0 < push(s3).reused < 10
    kill("pull", "pulled", 80)
    assert (egocache.open("pulled").stages, egocache.open("pulled").catalog.clips) == ([], {})
    assert 0 < pull(s3, cache="pulled").reused < 10
    assert snapshot("pulled") == snapshot(cache)


@pytest.mark.parametrize("harm", ["altered", "deleted"])
def test_damage_in_a_bucket_reaches_no_reader_and_push_repairs_it(s3, bucket, cache, harm):
    push(s3, stages=["colour"])
    chunk = bucket.Object(keys(bucket, "values/c.0.0")[0])
    chunk.put(Body=bytes(chunk.content_length)) if harm == "altered" else chunk.delete()
    with pytest.raises(DamagedError, match=r"features/colour/.*(checksum|missing)"):
        pull(s3, cache="pulled")
    assert egocache.open("pulled").stages == []
    if harm == "altered":
        bucket.objects.filter(Prefix=chunk.key.removesuffix("values/c.0.0")).delete()
    assert (push(s3, stages=["colour"]).copied, pull(s3, cache="pulled").copied) == (1, 1)
    assert snapshot("pulled", ["colour"]) == snapshot(cache, ["colour"])


@in_a_folder
def test_local_damage_is_not_pushed_and_pull_repairs_it(url, cache):
    expected = snapshot(cache)
    push(url)
    chunk = next(cache.glob("features/colour/*/*/values/c.0.0"))
    chunk.write_bytes(bytes(chunk.stat().st_size))
    with pytest.raises(DamagedError, match="egocache verify"):
        push(f"{url}-second")
    assert egocache.verify().damaged
    assert pull(url).copied == 1
    assert snapshot(cache) == expected


@in_a_folder
def test_the_destinations_labels_clips_and_recipes_are_kept_unless_replace_is_given(url, cache, dataset):
    push(url)
    other = Dataset(Path("other").absolute(), clip_count=0)
    other.add_clip("theirs")
    egocache.extract(other.save(), stages=CHEAP, settings={"loudness.wearer": False}, cache="colleague")
    assert [name[:9] for name in push(url, cache="colleague").not_current] == ["loudness@"]
    pull(url, cache="pulled")
    assert sorted(egocache.open("pulled").catalog.clips) == ["clip0", "clip1", "clip2", "theirs"]
    assert egocache.open("pulled").current == egocache.open(cache).current

    dataset.utterances[0]["label"] = 0
    del dataset.clips[2], dataset.utterances[6:]
    dataset.boxes = [box for box in dataset.boxes if box["clip"] != "clip2"]
    dataset.save()
    with pytest.raises(InputError, match="ingest"):
        push(url)
    egocache.ingest(dataset.folder)
    with pytest.raises(InputError, match=r"clip0 \(differs\), clip2 \(only there\).*--replace"):
        push(url)
    with pytest.raises(InputError, match=r"clip0 \(differs\)"):
        pull(url)
    push(url, replace=True)
    pull(url, replace=True, cache="pulled")
    assert labels("pulled") == [*labels(cache), *labels("colleague")]


def test_a_place_that_holds_something_else_is_left_alone(s3, bucket, cache, tmp_path):
    bucket.put_object(Key="lab/cache/thesis.tex", Body=b"mine")
    for action in push, pull:
        with pytest.raises(InputError, match="no cache at"):
            action(s3)
    bucket.put_object(Key="lab/cache/zarr.json", Body=b'{"attributes": {}}')
    for target in s3, (tmp_path / "data").as_uri():
        with pytest.raises(InputError, match="not an egocache cache"):
            push(target)
    assert len(keys(bucket, "")) == 2


def test_of_two_pushes_at_once_neither_is_lost(s3, cache, monkeypatch):
    publish = Bucket.publish

    def after_another_push(self):
        monkeypatch.setattr(Bucket, "publish", publish)
        push(s3, stages=["colour"])
        publish(self)

    monkeypatch.setattr(Bucket, "publish", after_another_push)
    with pytest.raises(EgocacheError, match="Someone else pushed"):
        push(s3, stages=["loudness"])
    push(s3, stages=["loudness"])
    pull(s3, cache="pulled")
    assert egocache.open("pulled").stages == ["colour", "loudness"]


def test_names_from_a_bucket_are_not_trusted_as_paths(s3, bucket, cache):
    push(s3, stages=["loudness"])
    entry = keys(bucket, "values/zarr.json")[0].replace("values/zarr.json", "zarr.json")
    original = bucket.Object(entry).get()["Body"].read()
    for name in "../../../../escaped", "values/../../escaped", "values/stage.py":
        attributes = json.loads(original)["attributes"]
        del attributes["checksum"]
        attributes["files"][name] = [0, ""]
        attributes["checksum"] = digest_json(attributes)
        bucket.put_object(Key=entry, Body=json.dumps({"attributes": attributes}).encode())
        with pytest.raises(DamagedError, match="never writes"):
            pull(s3, cache="pulled")
    assert not list(Path().rglob("escaped"))


def test_credentials_come_from_awss_files_and_are_never_shown_or_stored(s3, bucket, cache, endpoint, monkeypatch):
    for wrong in f"s3://dummy:{SECRET}@b/c", f"s3://dummy:a/{SECRET}@b", f"{s3}?token={SECRET}", f"ftp://{SECRET}":
        with pytest.raises(InputError) as caught:
            push(wrong)
        assert SECRET not in str(caught.value)
    with pytest.raises(EgocacheError, match="NoSuchBucket"):
        push("s3://absent/cache")
    Path("aws-credentials").write_text(f"[default]\naws_access_key_id=dummy\naws_secret_access_key={SECRET}\n")
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY":
        monkeypatch.delenv(f"AWS_{name}")
    assert push(s3, stages=["colour"]).copied == 4
    assert not any(SECRET.encode() in each.get()["Body"].read() for each in bucket.objects.all())
