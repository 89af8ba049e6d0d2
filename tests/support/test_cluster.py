"""Workers that lose their GPU, reach their walltime or never come. Every cluster here is on loopback."""

import logging
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import dask
import pytest
import yaml
from distributed import LocalCluster, get_worker
from support import CHEAP, CHEAP_INPUTS, ROOT, snapshot

import egocache
from egocache.support.cluster import Cluster
from egocache.support.errors import EgocacheError
from egocache.support.hardware import DeviceError

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def threads_as_workers(count):
    options = {"threads_per_worker": 1, "protocol": "tcp", "worker_dashboard_address": "127.0.0.1:0", **LOOPBACK}
    return LocalCluster(n_workers=count, processes=False, **options)


def test_a_worker_whose_gpu_fails_is_retired_and_the_others_do_its_share(caplog):
    def square(item, device):
        if get_worker().name == 0:
            raise DeviceError("The GPU has stopped working.")
        time.sleep(0.02)
        return item**2

    caplog.set_level(logging.INFO, "egocache")
    with threads_as_workers(2) as dask_cluster:
        results = dict(Cluster(None, dask_cluster.scheduler_address, 5).map(square, range(20), "cpu"))
        assert [worker.name for worker in dask_cluster.scheduler.workers.values()] == [1]
    assert results == {item: item**2 for item in range(20)}
    assert caplog.text.count("is retired") == 1
    assert len(re.findall(r"Worker \S+ computes on cpu \(.* CPU", caplog.text)) == 2


def test_an_item_that_breaks_gpus_takes_two_at_most():
    def work(item, device):
        if item == "bad":
            raise DeviceError("The GPU has stopped working.")
        return item

    with threads_as_workers(3) as dask_cluster:
        results = dict(Cluster(None, dask_cluster.scheduler_address, 1).map(work, ["bad", "good"], "cpu"))
    assert results == {"bad": None, "good": "good"}


def test_a_local_cluster_ends_with_its_last_gpu():
    def work(item, device):
        raise DeviceError("The GPU has stopped working.")

    with pytest.raises(EgocacheError, match=r"No worker is left\. The GPU has stopped working"):
        list(Cluster(1, None, 600).map(work, range(3), "cpu"))


@pytest.mark.parametrize("command", ["extract", "sweep"])
def test_when_the_last_worker_goes_the_command_waits_and_exits_with_1(command, dataset, learnable, monkeypatch):
    began, has_gone = threading.Event(), threading.Event()

    def stall(_):
        began.set()
        has_gone.wait()
        raise DeviceError  # so that the thread does no work after its worker has closed

    def reach_walltime():
        began.wait()
        time.sleep(0.5)
        dask_cluster.sync(dask_cluster.workers[0].close, executor_wait=False)

    monkeypatch.setattr("dask.system.CPU_COUNT", 1)
    monkeypatch.setattr("egocache.support.hardware.check_still_working", stall)
    Path("grid.yaml").write_text(yaml.safe_dump({"seeds": [0], "settings": {**CHEAP_INPUTS, "epochs": 1}}))
    with threads_as_workers(1) as dask_cluster:
        threading.Thread(target=reach_walltime, daemon=True).start()
        options = {"scheduler": dask_cluster.scheduler_address, "wait_s": 1}
        run = {
            "extract": lambda: egocache.extract(dataset.folder, stages=CHEAP, cache="new", **options),
            "sweep": lambda: egocache.sweep("grid.yaml", out="results", **options),
        }
        try:
            with pytest.raises(EgocacheError, match=r"last worker .* has gone, and none came within 1 s") as caught:
                run[command]()
        finally:
            has_gone.set()
    assert caught.value.exit_status == 1


def test_a_scheduler_that_stops_is_a_plain_error():
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), threads_as_workers(0) as dask_cluster:
        threading.Timer(1, dask_cluster.sync, [dask_cluster.scheduler.close]).start()
        with pytest.raises(EgocacheError, match="scheduler"):
            list(Cluster(None, dask_cluster.scheduler_address, 3).map(max, [1], "cpu"))


def test_the_manuals_slurm_recipe_outlasts_a_workers_lifetime(cache, dataset, tmp_path):
    """The page's own script and TLS settings, with an `sbatch` that starts each job on this machine."""
    page = (ROOT / "docs/clusters.md").read_text()
    subprocess.run(
        re.search(r"openssl req .*", page)[0].replace("4096", "2048").split(), capture_output=True, check=True
    )
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("/home/me/.config/dask", "."))
    on_loopback = {"jobqueue": {"slurm": {"scheduler-options": LOOPBACK}}}
    quickly = {"distributed": {"deploy": {"lost-worker-timeout": "100ms"}}}
    Path("tls.yaml").write_text(yaml.safe_dump(dask.config.merge(config, on_loopback, quickly)))
    # The first job's lifetime is over at once, so only a second job can finish the work.
    sbatch = """script=$(mktemp -p .); cp "$1" $script
        [ -e jobs ] || sed -i 's/230m/1ms/; s/stagger 4m/stagger 0s/' $script
        setsid sh $script >>log 2>&1 & echo $! | tee -a jobs"""
    for name, script in ("sbatch", sbatch), ("scancel", "kill -9 -$1; true"):
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    recipe = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    for old, new in {
        '"DATA", needed_by="egoadapt"': f"'{dataset.folder}', stages={CHEAP}, cache='slurm'",
        "maximum_jobs=8": "maximum_jobs=1",
        '"--lifetime",': '"--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--lifetime",',
    }.items():
        assert old in recipe
        recipe = recipe.replace(old, new)
    environment = os.environ | {"DASK_CONFIG": "tls.yaml", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(
        [sys.executable, "-c", recipe], env=environment, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr
    assert len(Path("jobs").read_text().split()) >= 2
    assert "tls://127.0.0.1" in Path("log").read_text()
    assert snapshot("slurm") == snapshot(cache)
