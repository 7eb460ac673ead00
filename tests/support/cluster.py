"""Fixtures for a cluster on real servers. tests/conftest.py makes them known to every test."""

import os
import shutil
import subprocess
import uuid
from types import SimpleNamespace

import pytest

from tests.support.forked import SERVERS

IN_CI = os.environ.get("CI") == "true"  # read before `home` cleans the environment


@pytest.fixture(scope="session")
def cluster_servers():
    from tests.support import cluster_servers

    if cluster_servers.MISSING:
        (pytest.fail if IN_CI else pytest.skip)(cluster_servers.MISSING)
    return cluster_servers


@pytest.fixture(scope="session")
def redis_server(cluster_servers, tmp_path_factory):
    with cluster_servers.RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The paths of a self-signed one for 127.0.0.1, and of its key."""
    paths = [(folder := tmp_path_factory.mktemp("tls")) / "certificate.pem", folder / "key.pem"]
    kind = ["-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=astrid"]
    uses = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run(["openssl", "req", *kind, *uses, "-out", paths[0], "-keyout", paths[1]], check=True)
    return paths


@pytest.fixture(scope="session")
def s3_server(cluster_servers, certificate, tmp_path_factory):
    with cluster_servers.S3Server(tmp_path_factory.mktemp("s3"), certificate) as server:
        yield server


@pytest.fixture
def cluster(configure, redis_server, s3_server, monkeypatch):
    """Puts `[cluster]` into the scratch home, with a prefix of this test's own.

    `redis` and `s3` are the servers, with `stop`, `start`, `restart` and `wipe`. `settings` is for `open_cluster`.
    More settings can follow, as in `configure("cluster.lease_seconds = 1")`.
    """
    from astrid.config.settings import ClusterSettings

    redis_server.start()  # an earlier test may have stopped it
    s3_server.start()
    settings = ClusterSettings(redis=redis_server.url, storage=f"s3://astrid/{uuid.uuid4().hex}")
    configure(f'cluster.redis = "{settings.redis}"\ncluster.storage = "{settings.storage}"')
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return SimpleNamespace(redis=redis_server, s3=s3_server, settings=settings)


@pytest.fixture
def start_worker(cluster, home, tmp_path):
    """Starts `astrid worker ARGUMENTS` and returns the process, whose output is in the file `log`.

    Each has a home of its own, with the test's config.toml and signing key.
    """
    from astrid.host.cluster.connection import Cluster

    Cluster(cluster.settings, home / ".astrid")  # makes the key
    fresh = shutil.copytree(home, tmp_path / "fresh-home")  # before the audit log has an entry
    workers = []

    def start(*arguments):
        own = shutil.copytree(fresh, tmp_path / f"worker-{len(workers) + 1}")
        shutil.copy(home / ".astrid/config.toml", own / ".astrid")
        with (own / "log").open("wb") as log:
            worker = SERVERS.start(
                "worker",
                *arguments,
                cwd=own,
                env=os.environ | {"HOME": str(own)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        worker.home, worker.log = own, own / "log"
        workers.append(worker)
        return worker

    yield start
    for worker in workers:
        worker.kill()
        worker.wait()
        print(worker.log.read_text())  # shown if the test failed
