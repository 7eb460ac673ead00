"""The subcommands that need a server: a cluster on Valkey and a folder, and a chat on a stand-in for Telegram.

Each function yields a label and the work to time. A worker or a server ends within its case, so that its CPU counts.
"""

import contextlib
import re
import subprocess
from functools import partial

from tests.support.cluster_servers import RedisServer
from tests.support.model import Call, Say
from tests.support.telegram import TelegramServer

TIMED = ("worker", "sessions push", "sessions pull", "serve", "pair list", "pair approve", "pair revoke")
SENDER = 7


@contextlib.contextmanager
def _configured(home, text):
    before = (file := home / "config.toml").read_text()
    file.write_text(f"{text}\n{before}")
    try:
        yield
    finally:
        file.write_text(before)


@contextlib.contextmanager
def _running(place, *arguments, **variables):
    options = {"cwd": place.project, "env": place.environment | variables, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(["astrid", *arguments], stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield
        finally:
            process.terminate()


def cluster(here):
    place, folder, task = here.place, here.place.project.parent, ""

    def send():
        nonlocal task
        task = place.astrid("--remote", "--mode", "autonomous", "Write a note").strip()

    def work():
        (home := folder / "worker").mkdir()
        key = (here.home / "audit/key.pub").read_text().strip()
        (home / "config.toml").write_text(f'{servers}\ncluster.submitters = ["{key}"]')
        place.server.script(Say("", Call("write_file", file_path="from_worker.txt", content="A note")), Say("Written"))
        with _running(place, "worker", "--mode", "autonomous", ASTRID_HOME=str(home)):
            assert "Written" in place.astrid("sessions", "wait", task)

    with RedisServer(folder / "redis") as redis:
        (storage := folder / "storage").mkdir()
        servers = f'cluster.redis = "{redis.url}"\ncluster.storage = "{storage.as_uri()}"'
        with _configured(here.home, servers):
            yield "--remote", send
            yield "worker: start, one task, stop", work
            yield "sessions pull", partial(place.astrid, "sessions", "pull", task)
            yield "sessions pull --apply", partial(place.astrid, "sessions", "pull", task, "--apply")
            assert (place.project / "from_worker.txt").exists()
            yield "sessions push", partial(place.astrid, "sessions", "push", here.words["session"])


def chat(here):
    place, answers = here.place, []

    def serve(expected):
        with _running(place, "serve", BOT_TOKEN=telegram.token):
            telegram.say(SENDER, "go")
            answers.append(telegram.wait_for(expected).text)

    with TelegramServer() as telegram:
        channel = f'type = "telegram", token_env = "BOT_TOKEN", base_url = "{telegram.url}"'
        with _configured(here.home, f'channels.phone = {{ {channel}, workspace = "{place.project}" }}'):
            yield "serve: start, give a pairing code, stop", partial(serve, "not paired")
            code = re.search(r"pair approve (\w{8})", answers[0])[1]
            yield "pair list", partial(place.astrid, "pair", "list")
            yield "pair approve", partial(place.astrid, "pair", "approve", code)
            place.server.script(Say("From the model"))
            yield "serve: start, answer a chat, stop", partial(serve, "From the model")
            yield "pair revoke", partial(place.astrid, "pair", "revoke", str(SENDER))
