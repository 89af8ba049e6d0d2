"""Where weights are found, and which downloads are allowed. The Hub and the authors' site are a server on loopback."""

import dataclasses
import hashlib
import http.server
import shutil
import socket
import threading
import time

import huggingface_hub.constants
import pooch
import pytest
from seeded_weights import write_seeded_weights
from support import one_clip

import egocache
from egocache.pipeline.backbones.weights import (
    MAGFACE,
    RESNET_18,
    SIXDREPNET,
    WeightsUnavailable,
    hub_file,
)
from egocache.support.errors import InputError

HUB_COPY = "/osanseviero/6DRepNet_300W_LP_AFLW2000/resolve/main/model.pth"
PINNED = f"/{RESNET_18.repository}/resolve/{RESNET_18.revision}/"


class Site(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 403)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", RESNET_18.revision)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    return endpoint


def fetch_resnet():
    hub_file(RESNET_18.repository, "config.json")
    return hub_file(RESNET_18.repository, "model.safetensors")


@pytest.fixture(scope="module")
def resnet():
    return fetch_resnet().parent


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A machine that has downloaded nothing yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.delenv("EGOCACHE_WEIGHTS", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.files, server.asked, server.address = {}, [], use_hub(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pose(site):
    return dataclasses.replace(SIXDREPNET, address=f"{site.address}/authors.pth")


def check(path):
    if path.read_bytes().startswith(b"<html>"):
        raise InputError("not a checkpoint")


@pytest.mark.parametrize(
    ("allowed", "on_hub", "expected"),
    [
        ("all", b"hub", b"hub"),
        ("hub", b"hub", b"hub"),
        ("", b"", b"authors"),
        ("ALL", b"<html>", b"authors"),
        ("hub", b"", None),
        ("hub", b"<html>", None),
        ("none", b"hub", None),
    ],
)
def test_6drepnet_comes_from_the_hub_and_then_its_authors(site, pose, monkeypatch, allowed, on_hub, expected):
    monkeypatch.setenv("EGOCACHE_DOWNLOADS", allowed)
    site.files = {HUB_COPY: on_hub, "/authors.pth": b"authors"}
    if expected:
        assert pose.fetch(None, check).read_bytes() == expected
        site.files = {}
        assert pose.fetch(None, check).read_bytes() == expected
    else:
        with pytest.raises(WeightsUnavailable, match=r"AFLW2000\.pth through.*EGOCACHE_WEIGHTS.*sixdrepnet\.weights="):
            pose.fetch(None, check)
        assert pose.find() is None
    assert ("/authors.pth" in site.asked) == (expected == b"authors")
    assert bool(site.asked) == (allowed != "none")


def test_files_on_this_machine_come_first(site, pose, tmp_path, monkeypatch):
    site.files = {HUB_COPY: b"hub", "/authors.pth": b"authors"}
    earlier = pooch.retrieve(pose.address, None, path=tmp_path / "user-cache/egocache/weights")  # as 0.1 did
    site.asked.clear()
    assert str(pose.fetch(None, check)) == str(pose.fetch(pose.address, check)) == earlier
    (own := tmp_path / pose.filenames[0]).write_bytes(b"own")
    monkeypatch.setenv("EGOCACHE_WEIGHTS", str(tmp_path))
    assert pose.fetch(None, check) == pose.fetch(pose.address, check) == own
    assert site.asked == []


def test_what_the_user_names_is_never_replaced(site, pose, monkeypatch):
    site.files = {HUB_COPY: b"hub", "/own.pth": b"own", "/page.pth": b"<html>"}
    for allowed, location, cause in (
        ("hub", f"{site.address}/own.pth", "EGOCACHE_DOWNLOADS is hub"),
        ("all", f"{site.address}/page.pth", "not the expected checkpoint"),
        ("all", f"{site.address}/absent.pth", "403"),
        ("all", "absent.pth", "is not a file"),
    ):
        monkeypatch.setenv("EGOCACHE_DOWNLOADS", allowed)
        with pytest.raises(InputError, match=cause) as raised:
            pose.fetch(location, check)
        assert not isinstance(raised.value, WeightsUnavailable)
    assert pose.fetch(f"{site.address}/own.pth", check).read_bytes() == b"own"
    site.files["/page.pth"] = b"mended"  # the bad download was not kept
    assert pose.fetch(f"{site.address}/page.pth", check).read_bytes() == b"mended"


@pytest.mark.parametrize("variable", ["EGOCACHE_WEIGHTS", "EGOCACHE_DOWNLOADS"])
def test_a_mistyped_variable_is_an_error_and_no_cause_for_a_fallback(pose, monkeypatch, variable):
    monkeypatch.setenv(variable, "nothing")
    with pytest.raises(InputError, match=f"{variable} is '?nothing") as raised:
        pose.fetch(None, check)
    assert not isinstance(raised.value, WeightsUnavailable)


def test_hub_models_come_at_their_pinned_revision_and_are_checked(resnet, site):
    site.files = {PINNED + "config.json": (resnet / "config.json").read_bytes(), PINNED + "model.safetensors": b"other"}
    assert hub_file(RESNET_18.repository, "config.json").read_bytes() == (resnet / "config.json").read_bytes()
    with pytest.raises(InputError, match=r"model\.safetensors is not the file of timm/resnet18"):
        fetch_resnet()


def test_another_revision_on_this_machine_is_used_only_if_its_files_are_the_same(resnet, site, tmp_path):
    cached = tmp_path / "hub/models--timm--resnet18.a1_in1k"
    snapshot = shutil.copytree(resnet, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(snapshot.name)
    assert (fetch_resnet().parent, site.asked) == (snapshot, [])
    (snapshot / "config.json").write_text("{}")
    assert RESNET_18.find() is None


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "resnet18.a1_in1k"])
def test_hub_models_are_found_in_the_weights_folder(resnet, site, tmp_path, monkeypatch, name):
    folder = shutil.copytree(resnet, tmp_path / "weights" / name)
    monkeypatch.setenv("EGOCACHE_WEIGHTS", "weights")
    assert (fetch_resnet().parent, site.asked) == (folder, [])


def test_without_a_network_it_fails_quickly_and_says_what_to_copy(site, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, closed.getsockname()[1])
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to try again"))
        with pytest.raises(WeightsUnavailable, match=rf"hf download timm/resnet18.* --revision {RESNET_18.revision}"):
            fetch_resnet()


def test_both_stages_find_their_checkpoints_in_the_weights_folder(site, dataset, tmp_path, monkeypatch):
    egocache.ingest(one_clip(tmp_path / "one", dataset.folder / "0.mp4", 0, 0.03))
    with pytest.raises(WeightsUnavailable, match=r"IrvingMeng/MagFace.*magface\.weights=FILE"):
        egocache.extract(stages=["magface"])
    monkeypatch.setenv("EGOCACHE_WEIGHTS", str(write_seeded_weights(tmp_path / "weights")))
    assert egocache.extract(stages=["sixdrepnet", "magface"]).computed == 2
    named = {"sixdrepnet.weights": SIXDREPNET.find(), "magface.weights": MAGFACE.find()}
    assert egocache.extract(stages=["sixdrepnet", "magface"], settings=named).reused == 2
