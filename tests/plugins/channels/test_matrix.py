"""The Matrix channel against a real Synapse."""

import asyncio
import contextlib
import json
import os
import random
import re
import socket
import subprocess
import traceback

import pytest
from nio.crypto.attachments import encrypt_attachment

from astrid.plugins.channels.channel import IMAGE_BYTES, Button, Outgoing, PermanentError, TemporaryError
from astrid.plugins.channels.matrix import MatrixChannel
from astrid.plugins.channels.matrix_messages import CONTENT_BYTES, render, split
from astrid.plugins.channels.settings import ChannelSettings
from astrid.protocol.errors import UsageError
from tests.support.model import Call, Say
from tests.support.synapse import run_synapse

ENCRYPTED = [{"type": "m.room.encryption", "state_key": "", "content": {"algorithm": "m.megolm.v1.aes-sha2"}}]


@pytest.fixture(scope="module")
def synapse(tmp_path_factory):
    with run_synapse(tmp_path_factory.mktemp("synapse")) as homeserver:
        yield homeserver


def matrix_channel(url, token, folder):
    folder.mkdir(exist_ok=True)
    return MatrixChannel(ChannelSettings(type="matrix", workspace=".", base_url=url), token, folder)


class Account:
    """A user whose device is a channel, with the cursor that `astrid serve` would keep."""

    def __init__(self, synapse, user, folder):
        self.url, self.user, self.folder, self.cursor = synapse.url, user, folder, ""
        self.channel = matrix_channel(self.url, user.token, folder)

    async def receive(self):
        batch = await self.channel.receive(self.cursor)
        self.cursor = batch.cursor
        return list(batch.messages)

    async def hear(self, count=1):
        messages = []
        while len(messages) < count:
            messages += await self.receive()
        return messages

    async def restart(self):
        await self.channel.close()
        self.channel = matrix_channel(self.url, self.user.token, self.folder)


@pytest.fixture
async def account(synapse, tmp_path, home):
    accounts = []

    def make(user=None):
        accounts.append(Account(synapse, user or synapse.register("bot"), tmp_path / f"channel-{len(accounts)}"))
        return accounts[-1]

    yield make
    for each in accounts:
        await each.channel.close()


@pytest.fixture
async def chat(synapse, account):
    """Ann, a bot, and their direct room, in which the bot has heard her greeting."""
    ann, bot = synapse.register("ann"), account()
    await bot.receive()
    room = ann.create_room(bot.user, is_direct=True)
    greeting = ann.say(room, "hello")
    [heard] = await bot.hear()
    assert (heard.id, heard.chat, heard.sender, heard.text, heard.group) == (greeting, room, ann.id, "hello", False)
    return ann, bot, room


async def test_nothing_is_heard_from_before_the_first_start_or_the_invitation(synapse, account):
    ann, bot = synapse.register("ann"), account()
    joined, invited, later = ann.create_room(bot.user), ann.create_room(bot.user), ann.create_room(preset="public_chat")
    bot.user.call("POST", f"/join/{joined}", {})
    ann.say(joined, "old")
    ann.say(invited, "old")
    assert await bot.receive() == []
    ann.say(later, "before the invitation")
    ann.call("POST", f"/rooms/{later}/invite", {"user_id": bot.user.id})
    for room in (joined, invited, later):
        ann.say(room, "new")
    heard = {(message.chat, message.text, message.group) for message in await bot.hear(3)}
    assert heard == {(joined, "new", False), (invited, "new", False), (later, "new", True)}


async def test_a_gap_after_a_restart_is_read_whole_and_in_order(synapse, chat):
    ann, bot, room = chat
    await bot.restart()
    texts = [f"message {number}" for number in range(14)]  # a sync gives ten
    for text in texts:
        ann.say(room, text)
    before = bot.cursor
    assert [message.text for message in await bot.receive()] == texts
    assert [message.text for message in (await bot.channel.receive(before)).messages] == texts

    ann.call("POST", f"/rooms/{room}/invite", {"user_id": synapse.register("bob").id})
    ann.say(room, "we are three")
    assert [(message.text, message.group) for message in await bot.hear()] == [("we are three", True)]


async def test_a_room_is_known_to_be_shared_before_any_sync_says_so(synapse, chat):
    ann, bot, room = chat
    bob = synapse.register("bob")
    assert [await bot.channel.is_private(room, user.id) for user in (ann, bob)] == [True, False]
    for verb, path, body, private in (
        ("POST", "invite", {"user_id": bob.id}, False),
        ("POST", "kick", {"user_id": bob.id}, True),
        ("PUT", "state/m.room.history_visibility", {"history_visibility": "world_readable"}, False),
        ("PUT", "state/m.room.history_visibility", {"history_visibility": "shared"}, True),
        ("PUT", "state/m.room.join_rules", {"join_rule": "public"}, False),
    ):
        ann.call(verb, f"/rooms/{room}/{path}", body)
        assert await bot.channel.is_private(room, ann.id) == private


async def test_edits_notices_and_malformed_events_are_skipped_and_images_come_in(chat):
    ann, bot, room = chat
    first = ann.say(room, "> <@bot:localhost> quoted\n> more\n\n /status", reply_to=ann.say(room, "first"))
    ann.send(room, {"msgtype": "m.text", "body": "* x", "m.relates_to": {"rel_type": "m.replace", "event_id": first}})
    ann.send(room, {"msgtype": "m.notice", "body": "from a bot"})
    ann.send(room, {"msgtype": "m.image", "body": "x", "url": 5, "info": []})
    ann.send(room, {"algorithm": "m.megolm.v1.aes-sha2"}, "m.room.encrypted")
    ann.send(room, {"m.relates_to": "x"}, "m.reaction")
    ann.send(room, {"msgtype": "m.audio", "body": "voice.ogg", "url": "mxc://localhost/a"})
    sealed, keys = encrypt_attachment(b"secret pixels")
    for content in (
        {"body": "what is this?", "filename": "a.png", "url": ann.upload(b"pixels")},
        {"body": "b.png", "file": {"url": ann.upload(sealed), **keys}},
        {"body": "c.png", "url": ann.upload(bytes(IMAGE_BYTES + 1))},
        {"body": "d.png", "url": "mxc://../config"},
    ):
        ann.send(room, {"msgtype": "m.image", **content})

    _, reply, audio, plain, encrypted, large, invalid = await bot.hear(7)
    assert reply.text == "/status"
    assert "text and images" in audio.problem
    assert (plain.text, await bot.channel.download(*plain.images)) == ("what is this?", b"pixels")
    assert (encrypted.text, await bot.channel.download(*encrypted.images)) == ("", b"secret pixels")
    for message, reason in ((large, "larger than 20 MiB"), (invalid, "no valid Matrix address")):
        with pytest.raises(PermanentError, match=reason):
            await bot.channel.download(*message.images)


async def test_buttons_work_after_a_restart_and_a_resend_is_not_doubled(chat):
    ann, bot, room = chat
    question = Outgoing("key-1", room, "@room Run it?", (Button("Allow", "/approve 7"), Button("Deny", "/deny 7")))
    asked = await bot.channel.send(question)
    await asyncio.to_thread(ann.wait_for, room, bot.user, "2️⃣", "m.reaction")
    await bot.restart()
    ann.react(room, asked, "🎉")
    ann.react(room, asked, "3️⃣")
    ann.react(room, asked, "2️⃣")
    ann.say(room, "1", reply_to=asked)
    ann.say(room, "1")
    heard = [(message.text, message.reply_to) for message in await bot.hear(3)]
    assert heard == [("/deny 7", asked), ("/approve 7", asked), ("1", "")]

    assert await bot.channel.send(question) == asked
    [sent] = ann.events(room, bot.user)
    assert "1️⃣ Allow (/approve 7)\n2️⃣ Deny (/deny 7)" in sent["content"]["body"]
    assert ann.call("GET", "/notifications", only="highlight")["notifications"] == []

    with pytest.raises(TemporaryError, match="M_LIMIT_EXCEEDED") as limit:
        for number in range(200):
            await bot.channel.send(Outgoing(f"flood-{number}", room, "again"))
    assert 0 < limit.value.retry_after <= 2
    assert await bot.channel.send(Outgoing("after-the-limit", room, "this one waits"))


async def test_an_encrypted_room_works_across_a_restart_and_never_takes_over_a_device(synapse, account, caplog):
    ann, bot = account(synapse.register("ann")), account()
    await ann.receive()
    await bot.receive()
    room = ann.user.create_room(bot.user, initial_state=ENCRYPTED)
    await bot.receive()
    await ann.receive()
    await ann.channel.send(Outgoing("1", room, "the plan"))
    assert [message.text for message in await bot.hear()] == ["the plan"]

    await bot.restart()
    await ann.channel.send(Outgoing("2", room, "more"))
    assert [message.text for message in await bot.hear()] == ["more"]
    parts = bot.channel.split('😀"<' * 1500)
    for number, part in enumerate(parts):
        await bot.channel.send(Outgoing(f"part-{number}", room, part, (Button("😀" * 99, "/a"),) * 9))
    assert [message.text.split()[0] for message in await ann.hear(len(parts))] == parts
    assert ann.user.events(room, bot.user) == []

    published = ann.user.call("POST", "/keys/query", {"device_keys": {bot.user.id: []}})
    without_keys = account(bot.user)
    await without_keys.receive()
    await ann.channel.send(Outgoing("3", room, "unreadable"))
    [heard] = await without_keys.hear()
    assert "token of a new login" in heard.problem and heard.problem in caplog.text
    for key in ("4", "5"):
        with pytest.raises(PermanentError, match="cannot use encrypted rooms"):
            await without_keys.channel.send(Outgoing(key, room, "not in the clear"))
    assert [event["content"]["body"] for event in ann.user.events(room, bot.user)] == [heard.problem]
    assert ann.user.call("POST", "/keys/query", {"device_keys": {bot.user.id: []}}) == published


async def test_failures_name_the_cause_and_not_the_token(synapse, tmp_path, home, caplog):
    caplog.set_level("DEBUG")
    token = "syt_not_a_real_token"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, kind, cause in (
            (synapse.url, TemporaryError, "M_UNKNOWN_TOKEN.*Log in again"),
            (f"{synapse.url}/wrong", PermanentError, "check `base_url`"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}", TemporaryError, "Could not reach"),
        ):
            channel = matrix_channel(url, token, tmp_path)
            with pytest.raises(kind, match=cause) as failure:
                await channel.receive("")
            await channel.close()
            assert token not in "".join(traceback.format_exception(failure.value)) + caplog.text
    with pytest.raises(UsageError, match="base_url"):
        matrix_channel("", token, tmp_path)
    with pytest.raises(UsageError, match="token_env"):
        matrix_channel(synapse.url, f"{token}\nHost: x", tmp_path)


@contextlib.contextmanager
def serving(project, token, log):
    """The installed `astrid serve`, which is killed at the end with no chance to tidy up."""
    environment = {**os.environ, "BOT": token}
    with open(log, "a") as output:
        process = subprocess.Popen(["astrid", "serve"], cwd=project, env=environment, stdout=output, stderr=output)
    try:
        yield
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


def wait_for_first_start(ann, bot):
    """The bot joins a room only once it is listening."""
    room = ann.create_room(bot, is_direct=True)
    ann.wait_for(room, bot, "join", "m.room.member")
    return room


def test_pairing_an_approval_and_a_kill_through_astrid_serve(synapse, astrid, server, project, home, configure):
    ann, bot, log = synapse.register("ann"), synapse.register("bot"), home / "serve.log"
    channel = f'type = "matrix", base_url = "{synapse.url}", token_env = "BOT", workspace = "{project}"'
    configure(f"channels.phone = {{ {channel} }}")
    server.script(
        Say("", Call("write_file", file_path="new.txt", content="<fresh>\n")), Say("**Written.**"), Say("Again.")
    )
    with serving(project, bot.token, log):
        room = wait_for_first_start(ann, bot)
        ann.say(room, "a stranger's words")
        code = re.search("pair approve ([A-Z0-9]{8})", ann.wait_for(room, bot, "pair approve")["content"]["body"])[1]
        assert server.requests == []
        assert astrid("pair", "approve", code).returncode == 0
        ann.wait_for(room, bot, "You are paired")

        ann.say(room, "write the file")
        approval = ann.wait_for(room, bot, "Allow once")
        assert "+&lt;fresh&gt;" in approval["content"]["formatted_body"] and not (project / "new.txt").exists()
        ann.react(room, approval["event_id"], "1️⃣")
        ann.wait_for(room, bot, "<strong>Written.</strong>")
        assert (project / "new.txt").read_text() == "<fresh>\n"

    ann.say(room, "sent while it was down")
    with serving(project, bot.token, log):
        ann.wait_for(room, bot, "Again.")

    said = [event["content"]["body"] for event in ann.events(room, bot)]
    assert len(said) == len(set(said))
    conversation = json.dumps(server.requests[-1].body)
    counts = [conversation.count(text) for text in ("a stranger's words", "write the file", "sent while it was down")]
    assert (counts, len(server.requests)) == ([0, 1, 1], 3)
    assert bot.token not in log.read_text() + conversation


def test_markup_in_a_message_stays_text():
    content = render("**b** <img src=x> ![i](mxc://a/b) [j](javascript:x)", [Button("<b>", "/a")])
    assert content["formatted_body"].startswith("<p><strong>b</strong> &lt;img src=x&gt; !<a ")
    assert not any(markup in content["formatted_body"] for markup in ("<img", "<b>", 'href="javascript'))
    assert content["m.mentions"] == {}


def test_a_long_code_block_is_code_in_every_part():
    parts = split("```diff\n" + "- # <old>\n" * 4000 + "```\n")
    rendered = [render(part)["formatted_body"] for part in parts]
    assert len(parts) > 1 and all(html.startswith('<pre><code class="language-diff">') for html in rendered)
    assert "".join(rendered).count("- # &lt;old&gt;\n") == 4000


@pytest.mark.parametrize("seed", range(3))
def test_parts_fit_and_lose_nothing(seed):
    pieces = ["word ", "\n", "\n\n", "😀" * 700, '"' * 3000, "|a|b|\n|-|-|\n", "> ", "<&>"]
    text = "".join(random.Random(seed).choices(pieces, k=80)) + "end"
    parts = split(text)
    assert "".join(parts) == text
    assert all(len(json.dumps(render(part))) <= CONTENT_BYTES for part in parts)
