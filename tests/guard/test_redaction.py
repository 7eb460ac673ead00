import json
import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astrid.guard.redaction import MASK, Redactor, secret_values
from astrid.guard.secret_detection import looks_secret
from tests.support.secrets import armoured, github_token, key_rows, leaks, noise

HEX = "0123456789abcdef"
UUID = "-".join(noise(length, seed, HEX) for seed, length in enumerate((8, 4, 4, 4, 12)))
KEYS = [
    github_token(),
    "sk" + "-ant-api03-" + noise(95),
    "sk" + "-proj-" + noise(120),
    "sk" + "-" + noise(32, alphabet=HEX),
    "sk" + "_live_" + noise(24),
    "github" + "_pat_" + noise(82),
    "gl" + "pat-" + noise(20),
    "AK" + "IA" + noise(16, alphabet=string.ascii_uppercase + "234567"),
    "AI" + "za" + noise(35),
    "xo" + "xb-1234567890-" + noise(24),
    "np" + "m_" + noise(36),
    "h" + "f_" + noise(34, alphabet=string.ascii_letters),
    ".".join(["ey" + "J" + noise(30), "ey" + "J" + noise(700), noise(43)]),
]


def plain(text):
    return re.sub(MASK, "#", text)


@pytest.mark.parametrize("place", ["{}", "é '{}', b", "x={}&y", "a\\n{}\\n", "\x1b[31m{}\x1b[0m", "a\r\n{}\r\n"])
def test_vendors_keys_are_masked_wherever_they_stand(place):
    assert [plain(Redactor().redact(place.format(key))) for key in KEYS] == [place.format("#")] * len(KEYS)


@pytest.mark.parametrize(
    "place",
    [
        "postgres://app:{}@db/main",
        "redis://:{}@cache",
        "curl -H 'Authorization: Bearer {}' x",
        '"Authorization": "Basic {}"',
        "export AWS_SECRET_ACCESS_KEY={}",
        'api_key: str = "{}"',
        '{{"clientSecret": "{}"}}',
        '{{\\"token\\": \\"{}\\"}}',
        "  password: {}",
        "X-Api-Key: {}",
        "GET /x?access_token={}&a=b",
        "run --token={}",
        "env['DB_PASS'] = '{}'",
    ],
)
def test_a_value_is_masked_for_its_place(place):
    for value in [
        noise(32),
        noise(40, alphabet=HEX),
        noise(20, 1),
        noise(32, alphabet=string.ascii_lowercase + string.digits),
    ]:
        assert plain(Redactor().redact(place.format(value))) == place.format("#")


@pytest.mark.parametrize(
    "text",
    [
        f"commit {noise(40, alphabet=HEX)}\n{noise(64, alphabet=HEX)}\nsha256:{noise(64, alphabet=HEX)}",
        f'id = "{UUID}"\n"ChangeToken": "{UUID}"\nkey: {noise(40, alphabet=HEX)}',
        f'"integrity": "sha512-{noise(86)}==",\n  integrity sha384-{noise(64)}\nx/oauth2 v1 h1:{noise(43)}=',
        "token = get_token()\npassword = self.config.db2.password\nprivate_key: Ed25519PrivateKey",
        'API_KEY = os.environ["API_KEY"]\nmax_tokens = 100000000\nSECRET = "your-secret-here-123"',
        "postgres://user:${PASSWORD}@db https://host:8080/a@b\nAuthorization: Bearer $TOKEN",
        "task-management-service-v2-Deployment sk-learn-compatible-estimators",
        f'HEADER = "{armoured([]).split(chr(10))[0]}"\nload_pem_private_key(SomeVeryLongClassNameHere)',
        armoured(key_rows(), "CERTIFICATE"),
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor().redact(text) == text


@pytest.mark.parametrize("prefix", ["", "{}\t", "deploy/id:{}:", "+", "    "])
@pytest.mark.parametrize("width", [64, 70])
def test_any_page_of_a_private_key_is_masked_line_for_line(prefix, width):
    rows = key_rows(width=width)
    lines = [prefix.format(number) + line for number, line in enumerate(armoured(rows).splitlines(), 1)]
    for page in (lines, lines[:4], lines[5:9], lines[7:8], lines[-4:]):
        shown = Redactor().redact("\n".join(page))
        assert not leaks("".join(rows), shown)
        assert shown.count("\n") == len(page) - 1


def test_a_private_key_in_json_is_masked_and_stays_json():
    shown = Redactor().redact(json.dumps({"private_key": armoured(key_rows()), "project": "demo"}))
    assert not leaks("".join(key_rows()), shown)
    assert json.loads(shown)["project"] == "demo"


def test_known_values_are_masked_unless_short_or_turned_off():
    text = f"correct horse battery, none, {github_token()}"
    assert plain(Redactor(["correct horse battery", "none", ""]).redact(text)) == "#, none, #"
    off = Redactor(["correct horse battery"], enabled=False)
    assert off.redact(text) == off.redact_secret_file(text) == off.stream().feed(text) == text


def test_the_environments_secrets_are_told_by_name():
    assert all(map(looks_secret, ["OPENAI_API_KEY", "GH_TOKEN", "PGPASSWORD", "MYSQL_PWD", "SECRET_KEY_BASE"]))
    assert not any(map(looks_secret, ["PWD", "OLDPWD", "PATH", "SSH_AUTH_SOCK", "GIT_AUTHOR_NAME", "MAX_TOKENS"]))
    found = secret_values({"A_TOKEN": "t0-abcdef", "DB": "pg://u:s3cr3t-pw@h", "SSL_KEY": "/etc/a.key", "X": noise(30)})
    assert found == ["t0-abcdef", "s3cr3t-pw"]


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_secret_files_values_are_learned_again_when_it_changes(tmp_path, line_end):
    redactor, path = Redactor(), tmp_path / ".env"
    redactor.learn_file(path)
    lines = ["\ufeffDB_PASSWORD='blue moon 7' # old", "PORT=3000", "MODE=production", f"export ODD={noise(24)}"]
    path.write_text(line_end.join(lines))
    redactor.learn_file(path)
    assert (
        plain(redactor.redact(f"blue moon 7 3000 production {noise(24)} later-value"))
        == "# 3000 production # later-value"
    )
    path.write_text("TOKEN=later-value")
    redactor.learn_file(path)
    assert plain(redactor.redact("later-value, blue moon 7")) == "#, #"


def test_the_passwords_at_the_end_of_a_large_secret_file_are_learned(tmp_path):
    redactor, path = Redactor(), tmp_path / "terraform.tfstate"
    last = {"id": noise(24), "key": "img/a.png", "password": "blue-moon-7", "url": "pg://app:red-sun-88@db/shop"}
    path.write_text(json.dumps([*({"name": f"server {n}"} for n in range(10_000)), last], indent=2))
    redactor.learn_file(path)
    assert plain(redactor.redact(f"blue-moon-7 red-sun-88 img/a.png {last['id']}")) == f"# # img/a.png {last['id']}"


def test_every_value_in_a_secret_files_own_text_is_masked():
    lines = {
        "1\tPORT=3000": "1\tPORT=#",
        "2\t# a remark": "2\t# a remark",
        "3\t# OLD=abc": "3\t# OLD=#",
        '4\texport A="first': '4\texport A="#',
        '5\tsecond"': '5\t#"',
        "6\tEMPTY=": "6\tEMPTY=",
        "7\tmachine a login b password c.": "7\t#",
        "8\tQw==": "8\t#",
        f"9\tURL=pg://u:{noise(12)}@h": "9\tURL=#",
        ".env:10:PIN=1234": ".env:10:PIN=#",
        "PIN=12-34-56": "PIN=#",
        "[More follows: go on with offset=11.]": "[More follows: go on with offset=11.]",
        "Edited .env.": "Edited .env.",
        "Refused: this needs approval.": "Refused: this needs approval.",
    }
    redactor = Redactor()
    assert plain(redactor.redact_secret_file(redactor.redact("\n".join(lines)))).split("\n") == list(lines.values())


PIECES = [*KEYS[:4], "blue moon 7", f"token = '{noise(30)}'", armoured(key_rows(200)), "pg://u:s3cr3t@h", "word", "..."]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([" ", "\n", "\r\n"]))), st.integers(1, 90))
def test_live_output_is_masked_as_the_whole_is_and_masking_twice_changes_nothing(pieces, size):
    text, redactor = "".join(map("".join, pieces)), Redactor(["blue moon 7"])
    stream, whole = redactor.stream(), redactor.redact(text)
    assert "".join(stream.feed(text[at : at + size]) for at in range(0, len(text), size)) + stream.flush() == whole
    assert redactor.redact(whole) == whole
    assert whole.count("\n") == text.count("\n")


def test_live_output_holds_back_only_an_unfinished_word():
    stream = Redactor().stream()
    assert [stream.feed(chunk) for chunk in ("tests/a.py ", ".", ".", " 5", "0%\r")] == [
        "tests/a.py ",
        ".",
        ".",
        " ",
        "50%\r",
    ]
    assert stream.feed("x" * 100_000)


@pytest.mark.parametrize(
    "unit", ["key", "key=", "token='", "://a:", "eyJ", "-eyJ", "sk-", "A1b/", "1-", "\\n", " ", "key1"]
)
def test_a_long_repetitive_line_is_got_through(unit):
    text = armoured([unit * (200_000 // len(unit)) + "Z"])
    assert Redactor().redact_secret_file(text).count("\n") == Redactor().redact(text).count("\n") == 3
