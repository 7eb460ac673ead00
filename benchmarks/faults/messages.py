"""Messages from other programs, made to a given size. `limits.py` runs them."""

import contextlib
import itertools
import os

import msgspec

from astrid.host import wire
from astrid.host.address import Address, listening
from astrid.host.cluster.records import SessionRecord, record_key, step_key
from astrid.protocol.requests import ClientInfo, SessionSummary
from benchmarks.faults.flood import filled
from benchmarks.faults.oversized import GIB, KIB, MIB, limit, nested
from tests.support.model import Say
from tests.support.telegram import TelegramServer

STREAMED = ("-p", "--input-format", "stream-json", "--output-format", "stream-json")


@limit(32 * MIB - KIB, 4 * GIB, "over the limit")
def streamed_line(run, size):
    run.astrid(*STREAMED, feed=filled({"type": "user", "text": "go", "padding": "FILL"}, size))


@limit(200, 1_000_000, "Line 1 of standard input")
def streamed_nesting(run, depth):
    run.astrid(*STREAMED, feed=[f'{{"type": "user", "text": "go", "padding": {nested(depth)}}}'.encode()])


def to_socket(run, frame):
    """Sends it while a turn waits for its model. The turn must go on, whatever becomes of the client."""

    def respond(_):
        (session,) = listening(run.home)
        connection, token = Address(run.home, session).connect()
        connection.settimeout(60)
        answer = b""
        with connection, connection.makefile("rb") as answers, contextlib.suppress(ConnectionError):
            for piece in itertools.chain([wire.hello(token, ClientInfo("test", "1")), b"\n"], frame, [b"\n"]):
                connection.sendall(piece)
            answers.readline()
            answer = answers.readline()
        return Say("answered" if answer else "hung up")

    run.server.respond = respond
    run.astrid("-p", "go")


@limit(128 * MIB - KIB, 4 * GIB, "hung up", "answered")
def socket_frame(run, size):
    to_socket(run, filled({"type": "call", "id": 1, "request": {"type": "Describe", "padding": "FILL"}}, size))


@limit(200, 1_000_000, "hung up", "answered")
def socket_nesting(run, depth):
    to_socket(run, [f'{{"type": "call", "id": 1, "request": {nested(depth)}}}'.encode()])


def listed_beside_a_sound_record(run, data, size):
    storage = run.project.parent / "storage"
    sound = SessionRecord(SessionSummary("b" * 12, str(run.project), "all done", "", 1, 1, None, ""))
    for session, content in (("b" * 12, msgspec.msgpack.encode(sound)), ("a" * 12, data)):
        (path := storage / record_key(session)).parent.mkdir(parents=True)
        path.write_bytes(content)
    os.truncate(path, size)
    run.configure(f'cluster.storage = "{storage.as_uri()}"')
    run.astrid("sessions", "list", "--all")


@limit(4 * MIB, 4 * GIB, None)
def cluster_record(run, size):
    listed_beside_a_sound_record(run, b"", size)


@limit(200, 1_000_000, None)
def cluster_nesting(run, depth):
    data = b"\x81\xa1x" + b"\x91" * depth + b"\xc0"  # in MessagePack, {"x": [[[... null]]]}
    listed_beside_a_sound_record(run, data, len(data))


@limit(256 * MIB, 4 * GIB, "over the limit", "It is damaged")
def cluster_step(run, size):
    storage = run.project.parent / "storage"
    (path := storage / step_key("a" * 12, 1)).parent.mkdir(parents=True)
    path.touch()
    os.truncate(path, size)
    run.configure(f'cluster.storage = "{storage.as_uri()}"')
    run.astrid("sessions", "pull", "a" * 12)


@limit(4096, 64 * MIB, "over the limit")
def chat_message(run, size):
    with TelegramServer() as telegram:
        run.environment["BOT_TOKEN"] = telegram.token
        run.configure(
            f'[channels.phone]\ntype = "telegram"\ntoken_env = "BOT_TOKEN"\nbase_url = "{telegram.url}"\n'
            f'workspace = "{run.project}"\n'
        )
        with run.serving("serve"):
            telegram.say(1, "/start")
            offer = telegram.wait(lambda: next(iter(telegram.sent), None), 60)
            run.place.astrid("pair", "approve", offer.text.partition("pair approve ")[2][:8])
            telegram.say(1, "word " * (size // 5))
            ends = ("all done", "over the limit")
            sent = telegram.sent
            run.seen += telegram.wait(lambda: "".join(it.text for it in sent for end in ends if end in it.text), 60)
