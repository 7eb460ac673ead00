"""Every type of the protocol survives JSON, with each of its fields and each member of each union filled in."""

import itertools
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect as types

from astrid.protocol import requests
from astrid.protocol.updates import Update
from astrid.storage.schema import decode_event
from tests.support.json_client import response_type, through_json

REQUESTS = requests.Request.__subclasses__()
PLAIN = {
    types.StrType: "é\n",
    types.IntType: 7,
    types.FloatType: 0.5,
    types.BoolType: True,
    types.BytesType: b"\xff",
    types.NoneType: None,
    types.AnyType: {"a": [1]},
}


def examples(kind, within=()):
    """A struct that holds its own kind does so once."""
    match kind:
        case types.UnionType():
            return [value for member in kind.types for value in examples(member, within)]
        case types.StructType() if within.count(kind.cls) == 2:
            return []
        case types.StructType():
            assert kind.cls.__struct_config__.frozen
            columns = [examples(field.type, (*within, kind.cls)) for field in kind.fields]
            rows = zip(range(max(map(len, columns), default=1)), *map(itertools.cycle, columns), strict=False)
            return [kind.cls(*row[1:]) for row in rows]
        case types.VarTupleType() | types.ListType():
            return [(list if isinstance(kind, types.ListType) else tuple)(examples(kind.item_type, within))]
        case types.TupleType():
            return [tuple(examples(item, within)[0] for item in kind.item_types)]
        case types.DictType():
            return [{"key": value} for value in examples(kind.value_type, within)]
        case types.LiteralType():
            return list(kind.values)
        case types.CustomType():
            assert kind.cls is Path
            return [Path("/not utf-8 \udcff")]
    return [PLAIN[type(kind)]]


@pytest.mark.parametrize(
    "kind", [Update, requests.ClientInfo, requests.RequestFailed, *REQUESTS, *map(response_type, REQUESTS)]
)
def test_it_comes_back_equal(kind):
    for value in examples(types.type_info(kind)):
        assert through_json(value, kind) == value


def test_events_stored_without_their_typed_fields_get_them():
    def stored(**fields):
        return decode_event(msgspec.json.encode(fields))

    denial = stored(
        type="tool_result", call_id="1", status="denied", content="The user denied this call. Their reason: too risky"
    )
    assert denial.user_reason == "too risky"
    failure = stored(
        type="tool_result", call_id="1", status="failed", content="boom\n\nFind the cause before you try again."
    )
    assert failure.output == "boom"
    attachment = stored(type="notice", source="attachment a.py", text="")
    assert (attachment.kind, attachment.attachment_name) == ("attachment", "a.py")
