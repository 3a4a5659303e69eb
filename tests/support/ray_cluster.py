"""A real Ray cluster on loopback, with authentication on and every call to the outside switched off.

Each node has a disk of its own for its cache and its temporary files, and only the head has the bucket's settings.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil

from tests.support import jobs, s3

HEAD = "127.0.0.2"
# With Ray's defaults, metrics and events take a third of a core for as long as the cluster lives.
NO_MONITORING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_enable_core_worker_ray_event_to_aggregator": "0",
    "RAY_event_stats": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
}


class Cluster:
    def __init__(self, bucket_settings):
        self.home = Path(tempfile.mkdtemp(prefix="ray"))  # short, since sockets go under it
        # Ray asks the cloud metadata addresses which cloud it is on, unless it finds this description.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._port, self._dashboard, self._nodes = jobs.free_port(), jobs.free_port(), {}
        self._bucket_settings, self._disk = bucket_settings, self.home / "own"
        self._disk.mkdir()
        inherited = {key: value for key, value in os.environ.items() if not re.search("^AWS_|_proxy$", key, re.I)}
        self.environment = inherited | {
            **s3.SAFE,
            **NO_MONITORING,
            "HOME": str(self.home),
            "PATH": f"{jobs.BIN}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a node that is given no address takes loopback
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self._dashboard}",
            "RAY_worker_niceness": "0",  # or any other test starves them
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or each process compiles its node's copy of the checkout
        }
        subprocess.run(
            [jobs.BIN / "ray", "get-auth-token", "--generate"], env=self.environment, check=True, capture_output=True
        )

    def add_node(self, address, cpus):
        low = 20000 + 200 * int(address.rpartition(".")[2])
        command = (
            f"start --block --node-ip-address {address} --num-cpus {cpus} --num-gpus 0 --object-store-memory 100000000"
        )
        command += (
            f" --min-worker-port {low} --max-worker-port {low + 199} --dashboard-agent-listen-port {jobs.free_port()}"
        )
        command += f" --temp-dir {self.home}/{low}"  # nodes that share one delete each other's working directories
        environment = self.environment | {"LINEARARD_CACHE": str(self._disk), "TMPDIR": str(self._disk)}
        if address == HEAD:
            command += f" --head --no-monitor --port {self._port} --dashboard-port {self._dashboard}"
            command += f" --ray-client-server-port {jobs.free_port()}"
            environment |= self._bucket_settings
        else:
            command += f" --address {HEAD}:{self._port}"
            environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        log = self.home / f"{address}.log"
        apart = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
        apart += ["sh", "-c", 'mount -t tmpfs own "$TMPDIR" && exec "$@"', "sh"]
        with log.open("w") as file:
            words = [*apart, jobs.BIN / "ray", *command.split()]
            node = subprocess.Popen(words, env=environment, stdout=file, stderr=file)
        self._nodes[address] = node
        jobs.wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, pause=0.2)
        assert node.poll() is None, log.read_text()

    def preempt_node(self, address):
        """As a cloud does: with a notice, and then for good."""
        token = (self.home / ".ray/auth_token").read_text().strip()
        listing = urllib.request.Request(
            f"http://127.0.0.1:{self._dashboard}/api/v0/nodes", headers={"Authorization": f"Bearer {token}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(listing) as answer:
            (node,) = (n for n in json.load(answer)["data"]["result"]["result"] if n["node_ip"] == address)
        command = f"drain-node --address {HEAD}:{self._port} --node-id {node['node_id']} --reason-message test"
        command += " --reason DRAIN_NODE_REASON_PREEMPTION --deadline-remaining-seconds 1"
        subprocess.run([jobs.BIN / "ray", *command.split()], env=self.environment, check=True)
        self.kill_node(address)

    def kill_node(self, address):
        node = self._nodes.pop(address)
        for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
            if not jobs.is_gone(process.pid):
                process.send_signal(signal.SIGKILL)
        node.wait()

    def submit(self, *arguments):
        """Run launch/ray_job.py from the checkout, as the manual does. Returns a function that waits for the end."""
        command = "job submit --working-dir . -- python launch/ray_job.py"
        assert f"ray {command}" in (jobs.ROOT / "docs/cluster.md").read_text()
        return self.start([*command.split(), *arguments], jobs.ROOT)

    def submit_command(self, name, folder, *arguments, **variables):
        """Run a command as the Ray job `name`, from `folder` and with these environment variables."""
        runtime_env = json.dumps({"env_vars": variables})
        options = ["--submission-id", name, "--working-dir", ".", "--runtime-env-json", runtime_env]
        return self.start(["job", "submit", *options, "--", *arguments], folder)

    def start(self, words, folder):
        log = tempfile.NamedTemporaryFile("w", dir=self.home, suffix=".log", delete=False)  # noqa: SIM115
        with log:
            process = subprocess.Popen(
                [jobs.BIN / "ray", *words], cwd=folder, env=self.environment, stdout=log, stderr=log
            )
        return lambda: (process.wait(), Path(log.name).read_text())

    def stop_job(self, name):
        command = [jobs.BIN / "ray", "job", "stop", "--no-wait", name]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def close(self):
        for address in reversed(list(self._nodes)):
            self.kill_node(address)
        shutil.rmtree(self.home, ignore_errors=True)
