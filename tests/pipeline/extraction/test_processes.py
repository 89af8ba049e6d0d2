"""Real processes that are killed, interrupted, short of disk, or at work at the same time."""

import json
import multiprocessing
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import LocalCluster
from support import (
    CHEAP,
    CHEAP_INPUTS,
    STAGE_FILES,
    Dataset,
    as_bytes,
    command_line,
    run_cli,
    snapshot,
    stage_options,
)

import egocache
from egocache.support.cluster import local_client
from egocache.support.errors import EgocacheError, InputError
from egocache.support.settings import as_options


def whole_entries(cache, reference):
    """How many features can be read. Each must be right, and anything else must be plainly absent."""
    try:
        opened = egocache.open(cache)
    except InputError:
        return 0
    count = 0
    for (stage, name), expected in reference.items():
        with suppress(InputError):  # a DamagedError is not one
            assert as_bytes(opened.read(stage, name)) == expected
            count += 1
    return count


def extract_when_ready(ready, data, cache):
    ready.set()
    egocache.extract(data, stages=CHEAP, cache=cache)


def test_sigkill_at_fifty_moments(cache, dataset):
    reference = snapshot(cache)
    context = multiprocessing.get_context("forkserver")
    # Or most kills would land in imports, which take far longer than the work.
    own = [f"egocache.pipeline.{name}" for name in ("extraction.runner", "extraction.extract", "sources.ingest")]
    context.set_forkserver_preload([*own, "egocache.api", "distributed", "facenet_pytorch", "pandas", "zarr", __name__])

    def run(target, kill_after_s):
        ready = context.Event()
        process = context.Process(target=extract_when_ready, args=(ready, dataset.folder, target))
        process.start()
        ready.wait()
        started_s = time.monotonic()
        process.join(kill_after_s)
        process.kill()
        process.join()
        return time.monotonic() - started_s, process.exitcode == -signal.SIGKILL

    duration_s = min(run(f"timed{attempt}", 60)[0] for attempt in range(2))
    rng, kills, partial = np.random.default_rng(0), 0, 0
    while kills < 50:
        kills += run("killed", rng.uniform(0, duration_s))[1]
        partial += 0 < whole_entries("killed", reference) < len(reference)
        assert egocache.extract(dataset.folder, stages=CHEAP, cache="killed").failed == 0
        assert snapshot("killed") == reference
        shutil.rmtree("killed")
    assert partial >= 5


def fill_the_disk_at_fifty_moments(data, reference_cache, disk):
    reference, cache, ballast = snapshot(reference_cache), disk / "cache", disk / "ballast"
    egocache.extract(data, stages=CHEAP, cache=cache)
    needed_bytes = shutil.disk_usage(disk).used
    partial = 0
    for room_bytes in np.random.default_rng(0).integers(0, needed_bytes - 4096, 50):
        shutil.rmtree(cache)
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free - room_bytes))
        with pytest.raises((EgocacheError, OSError), match="No space left"):
            egocache.extract(data, stages=CHEAP, cache=cache)
        partial += 0 < whole_entries(cache, reference) < len(reference)
        ballast.unlink()
        assert egocache.extract(data, stages=CHEAP, cache=cache).failed == 0
        assert snapshot(cache) == reference
    assert partial >= 5


def with_private_mount(mount, *command, flags="-rm"):
    """Runs a command after a mount that only it can see."""
    if not shutil.which("unshare") or subprocess.run(["unshare", flags, *mount], capture_output=True).returncode:
        pytest.skip("needs Linux user namespaces")
    script = f'{shlex.join(map(str, mount))} && exec "$@"'
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    result = subprocess.run(
        ["unshare", flags, "sh", "-c", script, "sh", *command], env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def test_a_full_disk_at_fifty_moments(cache, dataset, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    code = f"from {__name__} import *; fill_the_disk_at_fifty_moments(*map(Path, sys.argv[1:]))"
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk]
    with_private_mount(mount, sys.executable, "-c", code, dataset.folder, cache, disk)


def test_a_read_only_copy_trains_without_media_or_network(learnable, tmp_path):
    media = Path(egocache.open().clip("clip0").media.path).parent
    hide = f"mount -t tmpfs none {shlex.quote(str(media))} && mount --bind -o ro cache cache && ! touch cache/x"
    settings = as_options({**CHEAP_INPUTS, "epochs": 1, "cross_layers": 1})
    output = with_private_mount(
        ["sh", "-c", hide], *command_line("train-head", "egoadapt", "--json", *settings), flags="-rmn"
    )
    assert json.loads(output)["val"]["utterances"] == 24


@pytest.fixture
def larger(tmp_path):
    """A dataset of twelve clips, and its features."""
    folder = Dataset(tmp_path / "data", clip_count=12).folder
    egocache.extract(folder, stages=CHEAP, cache="reference")
    return folder, snapshot("reference")


def test_two_extractions_and_a_reader_at_once(larger):
    data, reference = larger
    command = command_line("extract", data, *stage_options(), "--json")
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    while any(process.poll() is None for process in processes):
        whole_entries("cache", reference)
        time.sleep(0.05)
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert sum(report["computed"] for report in reports) == 36  # nothing twice
    assert snapshot("cache") == reference


@pytest.mark.parametrize("engine", [[], ["--workers", "2"]], ids=["in process", "on workers"])
def test_ctrl_c_stops_and_keeps_what_is_finished(larger, tmp_path, engine):
    data, reference = larger
    slow = tmp_path / "loudness.py"
    source = Path(STAGE_FILES["loudness"]).read_text()
    slow.write_text("import time\n" + source.replace("        levels =", "        time.sleep(1)\n        levels ="))
    process = subprocess.Popen(
        command_line("extract", data, "--stage", slow, *engine),
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    )
    while not whole_entries("cache", reference):
        assert process.poll() is None
        time.sleep(0.05)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=15)[1].decode()
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(family, timeout=5)[1])
    assert 0 < whole_entries("cache", reference) < 36


def test_a_killed_worker_costs_only_its_clip(larger, tmp_path, monkeypatch):
    data, reference = larger
    (fuses := tmp_path / "fuses").mkdir()
    (fuses / "once").touch()
    monkeypatch.setenv("EGOCACHE_TEST_FUSES", str(fuses))
    report = egocache.extract(data, stages=[*CHEAP, STAGE_FILES["fragile"]], workers=2)
    loads = fuses.with_suffix(".loads").read_text().split()
    assert not list(fuses.iterdir())
    assert len(loads) == len(set(loads)) <= 3  # once in each worker, and in the dead one's successor
    assert (report.computed + report.reused, report.failed) == (48, 0)
    assert snapshot("cache") == reference
    egocache.extract(data, stages=[STAGE_FILES["fragile"]], cache="reference")
    assert snapshot("cache", ["fragile"]) == snapshot("reference", ["fragile"])


def test_a_local_cluster_listens_on_loopback_only():
    with local_client(1):
        me = psutil.Process()
        sockets = [found for process in (me, *me.children(recursive=True)) for found in process.net_connections()]
    addresses = [found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN]
    assert len(addresses) >= 4
    assert set(addresses) == {"127.0.0.1"}


def test_joining_a_scheduler(cache, dataset):
    with LocalCluster(n_workers=0, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        request = {"stages": CHEAP, "cache": "joined", "scheduler": cluster.scheduler_address}
        with pytest.raises(InputError, match="has no workers"):
            egocache.extract(dataset.folder, wait_s=0.2, **request)
        cluster.scale(1)
        assert egocache.extract(wait_s=60, **request).computed == 9
    assert snapshot("joined") == snapshot(cache)


def test_a_wrong_address_is_a_clear_error(dataset):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        result = run_cli("extract", dataset.folder, *stage_options(), "--scheduler", address)
    assert result.returncode == 2
    assert f"No Dask scheduler answers at {address}" in result.stderr
