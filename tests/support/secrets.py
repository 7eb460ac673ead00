"""Made-up secrets, built at run time so that no key-shaped text is committed."""

import base64
import random
import string
import textwrap

LETTERS = string.ascii_letters + string.digits


def noise(length, seed=0, alphabet=LETTERS):
    return "".join(random.Random(f"{seed} {length}").choices(alphabet, k=length))


def github_token(seed=0):
    return "gh" + "p_" + noise(36, seed)


def key_rows(size=1190, width=64):
    return textwrap.wrap(base64.b64encode(random.Random(size).randbytes(size)).decode(), width)


def armoured(rows, label="PRIVATE KEY"):
    return "\n".join([f"-----BEGIN {label}-----", *rows, f"-----END {label}-----", ""])


def leaks(secret, text, length=8):
    """Whether any `length` characters in a row of the secret are in the text."""
    return any(secret[at : at + length] in text for at in range(max(1, len(secret) - length + 1)))
