"""A real Ray cluster that stays on loopback. Run as a script, it holds the cluster until its input closes."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import user_environment


@contextmanager
def local_ray(num_cpus):
    """Yield the environment in which a process joins the cluster."""
    # Ray keeps its sockets here, so the path must be short, and the token that clients need.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file, Ray asks the clouds' metadata addresses where it is, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = user_environment(
            PYTHONPATH=str(Path(__file__).parents[2]),
            HOME=home,
            RAY_TMPDIR=home,
            RAY_USAGE_STATS_ENABLED="0",
            # Makes Ray take 127.0.0.1, where it would find its address by routing to a public one.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RES_OPTIONS="attempts:0",
            RAY_memory_monitor_refresh_ms="0",
        )
        command = [sys.executable, "-m", __name__, str(num_cpus), f"{home}/address"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as head:
            assert "ready\n" in head.stdout
            address = Path(home, "address").read_text()
            assert address.startswith("127.0.0.1:")
            yield environment | {"RAY_ADDRESS": address}


if __name__ == "__main__":
    import ray

    cluster = ray.init(
        "local",
        num_cpus=int(sys.argv[1]),
        num_gpus=0,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=100 << 20,
    )
    Path(sys.argv[2]).write_text(cluster.address_info["address"])
    print("ready", flush=True)
    sys.stdin.read()
    ray.shutdown()
