import asyncio
import logging
import time
import traceback

import pytest

from astrid.plugins.channels.channel import Button, Outgoing, PermanentError, TemporaryError
from astrid.plugins.channels.settings import ChannelSettings
from astrid.plugins.channels.telegram import TelegramChannel
from astrid.protocol.errors import UsageError
from tests.support.telegram import FILE_BYTES, Refusal, TelegramServer

ANN, GROUP, SUPERGROUP = 7, -55, -1000000000055


@pytest.fixture
def telegram():
    with TelegramServer() as telegram:
        yield telegram
    assert telegram.rejected == []


@pytest.fixture
async def connect(telegram, tmp_path):
    channels = []

    def connect(token=telegram.token, base_url=telegram.url):
        settings = ChannelSettings(type="telegram", workspace=".", token_env="BOT_TOKEN", base_url=base_url)
        channels.append(TelegramChannel(settings, token, tmp_path))
        return channels[-1]

    yield connect
    for channel in channels:
        await channel.close()


async def received(channel):
    return (await channel.receive("")).messages


async def test_a_message_is_confirmed_only_by_passing_its_cursor(telegram, connect):
    telegram.say(ANN, "one")
    batch = await connect().receive("")
    assert [(each.chat, each.sender, each.text, each.group) for each in batch.messages] == [("7", "7", "one", False)]
    assert await received(connect()) == batch.messages
    telegram.say(ANN, "two")
    assert [each.text for each in (await connect().receive(batch.cursor)).messages] == ["two"]
    assert len(telegram.updates) == 1


async def test_a_huge_message_is_refused_and_holds_up_no_other(telegram, connect, monkeypatch):
    monkeypatch.setattr("astrid.plugins.channels.telegram_api.ANSWER_BYTES", 10_000)
    for text in ("before", "wörd " * 100_000, "after"):
        telegram.say(ANN, text)
    channel, cursor, heard = connect(), "", []
    for _ in range(3):
        cursor = (batch := await channel.receive(cursor)).cursor
        heard += [(it.chat, it.text, "over the limit" in it.problem) for it in batch.messages]
    assert heard == [("7", "before", False), ("7", "", True), ("7", "after", False)]


async def test_a_cursor_loses_nothing_when_the_numbering_starts_again(telegram, connect, monkeypatch):
    telegram.say(ANN, "one")
    cursor = (await connect().receive("")).cursor
    telegram.updates, telegram.next_update = [], 5
    telegram.say(ANN, "two")
    with TelegramServer("99:another-bot") as other:
        other.say(ANN, "three")
        assert (await connect(other.token, other.url).receive(cursor)).messages[0].text == "three"
    next_week = time.time() + 7 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: next_week)
    assert (await connect().receive(cursor)).messages[0].text == "two"


async def test_what_is_heard_in_a_group(telegram, connect):
    for text in ("/stop@Astrid_Bot now", "/stop@other_bot", "/stop@astrid_bot2", "@astrid_bot hello", "/cost"):
        telegram.say(ANN, text, chat=GROUP)
    telegram.say(ANN, "edited", chat=GROUP, kind="edited_message")
    telegram.say(ANN, "anonymous", chat=GROUP, sender_chat={"id": GROUP, "type": "group"})
    telegram.say(ANN, chat=GROUP, new_chat_title="Shop")
    telegram.say(ANN, "/stop", chat=GROUP, forward_origin={"type": "hidden_user"})
    telegram.say(ANN, "this", chat=GROUP, entities=[{"type": "text_link", "url": "https://example.com"}])
    messages = await received(connect())
    texts = ["/stop now", "hello", "/cost", "Forwarded message:\n/stop", "this\nhttps://example.com"]
    assert [each.text for each in messages] == texts
    assert {(each.chat, each.sender, each.group) for each in messages} == {("-55", "7", True)}


async def test_a_forums_topic_is_a_chat_of_its_own(telegram, connect):
    channel = connect()
    telegram.say(ANN, "hello", chat=SUPERGROUP, message_thread_id=9, is_topic_message=True)
    [message] = await received(channel)
    await channel.send(Outgoing("key", message.chat, "hi"))
    assert telegram.sent[0].request == {"message_thread_id": 9, "link_preview_options": {"is_disabled": True}}


async def test_a_group_that_migrates_stays_the_same_chat(telegram, connect):
    channel, reply = connect(), Outgoing("key", str(GROUP), "hi")
    telegram.migrate(ANN, GROUP, SUPERGROUP)
    with pytest.raises(TemporaryError):
        await channel.send(reply)
    await channel.send(reply)
    telegram.updates.clear()
    telegram.say(ANN, "after", chat=SUPERGROUP)
    assert [each.chat for each in await received(connect())] == [str(GROUP)]
    telegram.migrate(ANN, GROUP - 1, SUPERGROUP - 1)
    telegram.say(ANN, "after", chat=SUPERGROUP - 1)
    assert (await received(channel))[-1].chat == str(GROUP - 1)
    assert [sent.chat for sent in telegram.sent] == [SUPERGROUP]


async def test_images_come_in_with_their_captions(telegram, connect):
    channel = connect()
    telegram.say(ANN, caption="file", document=telegram.upload(b"png", mime_type="image/png"))
    sizes = [telegram.upload(b"large", width=1280), telegram.upload(b"small", width=90)]
    telegram.say(ANN, caption="album", photo=sizes, media_group_id="a")
    telegram.say(ANN, photo=[telegram.upload(b"second", width=800)], media_group_id="a")
    messages = await received(channel)
    images = {each.text: [await channel.download(image) for image in each.images] for each in messages}
    assert images == {"file": [b"png"], "album": [b"large", b"second"]}


async def test_a_file_that_cannot_be_read_says_why(telegram, connect):
    channel, huge = connect(), telegram.upload(bytes(FILE_BYTES + 1), mime_type="image/png")
    telegram.say(ANN, document=huge)
    telegram.say(ANN, voice=telegram.upload(b"ogg", mime_type="audio/ogg"))
    large, voice = await received(channel)
    assert "20 MB" in large.problem
    assert "text and images" in voice.problem
    with pytest.raises(PermanentError, match="too big"):
        await channel.download(huge["file_id"])


async def test_a_press_or_a_reply_names_the_message_that_it_answers(telegram, connect):
    channel = connect()
    telegram.say(ANN, "hello")
    sent = await channel.send(Outgoing("key", "7", "May I?", (Button("Yes", "/approve 1"), Button("No", "/deny 1"))))
    telegram.press(ANN, telegram.sent[0], "No")
    telegram.say(ANN, "why?", reply_to_message=telegram.sent[0].message)
    _, press, reply = messages = await received(channel)
    assert (press.text, press.sender, press.reply_to) == ("/deny 1", "7", sent)
    assert reply.reply_to == sent
    assert list(telegram.presses.values()) == [True]
    assert await received(channel) == messages  # though Telegram now refuses to acknowledge the press


async def test_sends_keep_to_the_rate_limits(telegram, connect):
    channel, chats = connect(), [*range(1, 36), GROUP]

    async def send_two(chat):
        telegram.say(ANN, "hello", chat=chat)
        for text in "ab":
            await channel.send(Outgoing(text, str(chat), text))

    await asyncio.gather(*map(send_two, reversed(chats)))
    first, second = (sent.time for sent in telegram.sent if sent.chat == GROUP)
    assert second - first >= 60 / 20
    assert len(telegram.sent) == 2 * len(chats)


async def test_refusals_say_whether_and_when_to_try_again(telegram, connect):
    channel = connect()
    telegram.failures.append(Refusal(429, "Too Many Requests: retry after 17", retry_after=17))
    with pytest.raises(TemporaryError) as raised:
        await channel.send(Outgoing("key", "7", "hi"))
    assert raised.value.retry_after == 17
    telegram.say(ANN, "bye")
    telegram.blocked.add(ANN)
    with pytest.raises(PermanentError, match="blocked"):
        await channel.send(Outgoing("key", "7", "hi"))


async def test_a_second_program_on_the_same_bot_is_named_as_the_cause(telegram, connect):
    first = asyncio.create_task(connect().receive(""))
    await asyncio.to_thread(telegram.wait, lambda: telegram.polls)
    second = asyncio.create_task(connect().receive(""))
    with pytest.raises(TemporaryError, match="only one program"):
        await first
    telegram.say(ANN, "hello")
    assert (await second).messages


async def test_the_token_is_in_no_error_and_no_log(telegram, connect, server, caplog):
    caplog.set_level(logging.DEBUG)
    secret = telegram.token.partition(":")[2]

    async def failure(channel):
        with pytest.raises(TemporaryError) as raised:
            await channel.receive("")
        assert secret not in "".join(traceback.format_exception(raised.value))
        return str(raised.value)

    assert "Check the token" in await failure(connect(telegram.token + "x"))
    assert "check base_url" in await failure(connect(base_url=server.url))
    telegram.failures.append(Refusal(502, f"No route to /bot{telegram.token}/getMe"))
    assert "No route" in await failure(connect())
    telegram.go_down()
    assert "Cannot reach Telegram" in await failure(connect())
    assert "/getMe" in caplog.text
    assert secret not in caplog.text


async def test_settings_that_cannot_work_are_refused(connect):
    with pytest.raises(UsageError, match="BOT_TOKEN must hold"):
        connect("not/a token")
    with pytest.raises(UsageError, match="base_url must be"):
        connect(base_url="127.0.0.1:8081")
