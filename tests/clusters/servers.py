"""Real clusters and an S3 server, on loopback, that contact nothing else."""

import contextlib
import gc
import os
import secrets
import tempfile
from pathlib import Path

import psutil
import pytest

LOOPBACK = "127.0.0.1"
# Ray would keep its own in the first cluster's home, and expect it there for the second.
_RAY_TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def ray_cluster(*, workers, gpus=0):
    # Short, as Ray puts its sockets there.
    with tempfile.TemporaryDirectory(prefix="ray") as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks metadata servers which cloud it is in, even with no statistics.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_AUTH_TOKEN", _RAY_TOKEN)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # everywhere, this means loopback
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        import ray
        from cubed.runtime.executors.ray import RayExecutor

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # if imported before
        ray.init(
            "local",
            num_cpus=workers,
            num_gpus=gpus,
            resources={"TPU": 0},  # a TPU is described by a metadata server
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100_000_000,
            _memory=workers * 10**9,
            _node_ip_address=LOOPBACK,
            _temp_dir=home,
        )
        try:
            assert_only_loopback_listens()
            yield RayExecutor()
        finally:
            ray.shutdown()


@contextlib.contextmanager
def dask_cluster(*, workers):
    import dask
    from cubed.runtime.executors.dask import DaskExecutor
    from distributed import LocalCluster

    options = {"host": LOOPBACK, "threads_per_worker": 1, "memory_limit": "4GB"}
    # Even with no dashboard, each process has an HTTP server.
    http = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": f"{LOOPBACK}:0"}}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "120s"}),
        LocalCluster(n_workers=workers, **options, **http) as cluster,
    ):
        assert_only_loopback_listens()
        yield DaskExecutor(compute_kwargs={"address": cluster.scheduler_address})


@contextlib.contextmanager
def s3_bucket():
    """The URL of an empty bucket. Processes that start afterwards can reach it too."""
    import s3fs
    from moto.server import ThreadedMotoServer

    # These outlast the server, as scratch that is still held is deleted when the process exits.
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL=f"http://{LOOPBACK}:9")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": LOOPBACK,
            "no_proxy": LOOPBACK,
        }.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer(LOOPBACK, port=0, verbose=False)
        server.start()
        try:
            endpoint = f"http://{LOOPBACK}:{server.get_host_and_port()[1]}"
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            s3fs.S3FileSystem.clear_instance_cache()
            s3fs.S3FileSystem(endpoint_url=endpoint).call_s3("create_bucket", Bucket="bucket")
            yield "s3://bucket"
        finally:
            gc.collect()  # which deletes the scratch of arrays that are gone
            s3fs.S3FileSystem.clear_instance_cache()
            server.stop()


def assert_only_loopback_listens():
    addresses = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            listening = [each for each in process.net_connections() if each.status == "LISTEN"]
            addresses.update(each.laddr.ip for each in listening)
    assert addresses <= {LOOPBACK, f"::ffff:{LOOPBACK}", "::1"}
