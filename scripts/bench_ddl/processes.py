"""Processes in a temporary folder, on a loopback address of their own, which end with the benchmark."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

PATIENCE_SECONDS = 120
# The caller's settings must not reach the processes. etcd 3.4 refuses to start on ARM without the last.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("METASRV_", "ETCD_", "PG"))}
ENVIRONMENT |= {"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else {}

Word = str | int | float | Path


def run(*command: Word, stdin: str = "") -> str:
    done = subprocess.run(list(map(str, command)), input=stdin, env=ENVIRONMENT, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}: {done.stderr[-2000:]}")
    return done.stdout


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def wait_for(what: str, is_ready: Callable[[], object], pause: float = 0.05) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_ready():
        if time.monotonic() > deadline:
            raise RuntimeError(f"gave up waiting for {what}")
        time.sleep(pause)


class Process:
    def __init__(self, address: str, log: Path, command: tuple[Word, ...]) -> None:
        self.address, self.log = address, log
        with log.open("w") as output:
            self.handle = subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, stdout=output, stderr=output)

    def await_log(self, text: str) -> None:
        wait_for(self.log.stem, lambda: text in self.log.read_text() or self.handle.poll() is not None)
        if self.handle.poll() is not None:
            raise RuntimeError(f"{self.log.stem} did not start: {self.log.read_text()[-2000:]}")

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.handle.send_signal(how)
        self.handle.wait()

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.handle.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_kib(self) -> float:
        return int(Path(f"/proc/{self.handle.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1024

    def bytes_received(self) -> int:
        """Over the connections to its address that are open now."""
        words = run("ss", "--tcp", "--info", "--numeric", "src", self.address).split()
        return sum(int(word.partition(":")[2]) for word in words if word.startswith("bytes_received:"))


class Site(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.host = "127." + ".".join(str(random.randint(1, 250)) for _ in range(3))
        self.ports = itertools.count(23001)
        self.folder = Path(tempfile.mkdtemp(prefix="metasrv-bench-", dir=os.environ.get("TMPDIR", "/var/tmp")))
        self.callback(shutil.rmtree, self.folder)
        if run("stat", "--file-system", "--format=%T", self.folder).strip() in ("tmpfs", "ramfs"):
            self.close()
            raise RuntimeError(f"{self.folder.parent} is in memory, where fsync is free. Set TMPDIR")

    def address(self) -> str:
        return f"{self.host}:{next(self.ports)}"

    def start(self, name: str, address: str, *command: Word, stop: signal.Signals = signal.SIGKILL) -> Process:
        process = Process(address, self.folder / f"{name}.log", command)
        self.callback(process.stop, stop)
        return process

    def start_etcd(self) -> Process:
        address, peer = self.address(), f"http://{self.address()}"
        flags = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": f"http://{address}",
            "advertise-client-urls": f"http://{address}",
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "auto-compaction-mode": "periodic",
            # Minutes on end at the full rate would fill the quota with the five that deploy/ keeps.
            "auto-compaction-retention": "1m",
            "quota-backend-bytes": 8 << 30,
            "snapshot-count": 10_000,
        }
        etcd = self.start("etcd", address, os.environ["METASRV_TEST_ETCD"], *(f"--{k}={v}" for k, v in flags.items()))
        etcd.await_log("ready to serve client requests")
        return etcd

    def start_postgres(self, name: str, *settings: str) -> str:
        """A server with default settings but for these, and its URL."""
        data, address = self.folder / name, self.address()
        data.mkdir()
        as_owner: list[Word] = []
        if os.geteuid() == 0:
            self.folder.chmod(0o755)
            shutil.chown(data, 65534, 65534)
            as_owner = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        run(*as_owner, postgres_program("initdb"), "-D", data, "--no-sync", "-U", "bench", "-E", "UTF8", "--locale=C")
        (data / "pg_hba.conf").write_text("host all all 127.0.0.0/8 trust\n")
        flags: list[Word] = ["-D", data, "-h", self.host, "-p", address.rpartition(":")[2], "-k", ""]
        flags += [f"--{setting}" for setting in settings]
        postgres = self.start(name, address, *as_owner, postgres_program("postgres"), *flags, stop=signal.SIGQUIT)
        postgres.await_log("ready to accept connections")
        return f"postgres://bench@{address}/postgres"


def postgres_program(name: str) -> Path:
    return Path(os.environ["METASRV_TEST_POSTGRES"]) / name
