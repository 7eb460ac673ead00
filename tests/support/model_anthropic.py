"""The model server's Anthropic Messages."""

import hashlib
import json

from tests.support.model_rules import Pairs, check_images, check_tool, only, parts, require, text_of
from tests.support.model_script import AFTER_TEXT, BEFORE_CLOSE, Fail, fresh_id

WIRE = "anthropic"
MODELS = ("claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5")
PARAMETERS = """max_tokens messages model cache_control container diagnostics inference_geo metadata output_config
    service_tier speed stop_sequences stream system thinking tool_choice tools"""
FIELDS = {
    "text": "type text citations cache_control",
    "image": "type source cache_control",
    "thinking": "type thinking signature",
    "tool_use": "type id name input caller toolset_name cache_control",
    "tool_result": "type tool_use_id content is_error status toolset_name cache_control",
}
EFFORTS = ("low", "medium", "high", "xhigh", "max")
MAX_TOKENS = 128_000
BINDING_BETA = "thinking-binding-controls-2026-08-01"
STOPS = {"output_limit": "max_tokens", "refusal": "refusal", "paused": "pause_turn"}
ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def error(fail):
    kind = fail.code or ERRORS.get(fail.status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": fail.message}}


def stream_error():
    return error(Fail(529, "Overloaded"))


def wrong_key():
    return Fail(401, "invalid API key")


def unknown_model(model):
    return Fail(404, f"model: {model}")


def overflow(tokens, window):
    return Fail(400, f"prompt is too long: {tokens} tokens > {window} maximum")


def model_info(model, window):
    yes, no = {"supported": True}, {"supported": False}
    plain = "async_tools batch citations code_execution context_management image_input pdf_input structured_outputs"
    capabilities = dict.fromkeys(plain.split(), yes) | {
        "server_tools": no | {"code_execution": no, "web_search": no},
        "effort": yes | dict.fromkeys(EFFORTS, yes),
        "thinking": yes | {"types": {"adaptive": yes, "between_tools": no, "disabled": no, "enabled": no}},
    }
    names = {"type": "model", "id": model, "display_name": model}
    life = {"created_at": "2026-01-01T00:00:00Z", "lifecycle": "active"}
    return names | life | {"max_input_tokens": window, "max_tokens": MAX_TOKENS, "capabilities": capabilities}


def model_list(window):
    data = [model_info(model, window) for model in MODELS]
    return {"data": data, "has_more": False, "first_id": MODELS[0], "last_id": MODELS[-1]}


def read(request):
    body = request.body
    sent = [block for message in body["messages"] if message["role"] != "assistant" for block in blocks(message)]
    request.system = text_of(parts(body.get("system")))
    request.tools = [tool["name"] for tool in body.get("tools", [])]
    request.results = [text_of(blocks(block)) for block in sent if block["type"] == "tool_result"]
    request.user_text = text_of(sent)
    sources = [block["source"] for block in nested(sent) if block["type"] == "image"]
    request.images = [f"data:{source['media_type']};base64,{source['data']}" for source in sources]


def blocks(holder):
    return parts(holder.get("content"))


def nested(some_blocks):
    for block in some_blocks:
        yield block
        if block["type"] == "tool_result":
            yield from blocks(block)


def check(request):
    body = request.body
    check_parameters(request)
    for tool in body.get("tools", []):
        if tool.get("type") == "web_search_20250305":
            only(tool, "type name max_uses allowed_domains blocked_domains user_location cache_control", "tools")
            require(tool["name"] == "web_search", "tools.name: Input should be 'web_search'")
        else:
            check_tool(tool["name"], tool["input_schema"], request.tools)
    check_messages(body["messages"])
    every = [*parts(body.get("system")), *nested(block for each in body["messages"] for block in blocks(each))]
    for block in every:
        if block["type"] in FIELDS:
            only(block, FIELDS[block["type"]], block["type"])
        require(
            block["type"] != "text" or block["text"].strip(), "text content blocks must contain non-whitespace text"
        )
    marks = sum(bool(each.get("cache_control")) for each in [body, *body.get("tools", []), *every])
    require(marks <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {marks}.")
    check_images(request.images)
    recovery = body.get("thinking", {}).get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block"
    require(
        recovery or not Binding(body).broken,
        "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
    )


def check_parameters(request):
    body = request.body
    require(request.headers["anthropic-version"], "anthropic-version: header is required")
    only(body, PARAMETERS, "body")
    require(1 <= body["max_tokens"] <= MAX_TOKENS, f"max_tokens: must be between 1 and {MAX_TOKENS}")
    thinking = body.get("thinking", {"type": "adaptive"})
    beta = BINDING_BETA in request.headers.get("anthropic-beta", "")
    require(thinking["type"] == "adaptive", f"thinking.type.{thinking['type']} is not supported for this model")
    only(thinking, "type display block_binding" if beta else "type display", "thinking")
    require(body.get("output_config", {}).get("effort") in (None, *EFFORTS), "output_config.effort: unknown level")
    require(body.get("tool_choice", {}).get("type") not in ("any", "tool"), "forced tool_choice is not supported")


def check_messages(messages):
    require(messages, "messages: at least one message is required")
    require(messages[-1]["role"] != "assistant", "This model does not support assistant message prefill.")
    pairs, previous = Pairs(r"[a-zA-Z0-9_-]+"), None
    for message in messages:
        role = message["role"]
        only(message, "role content", "messages")
        require(role in ("user", "assistant") or (role, previous) == ("system", "user"), f"unexpected role {role}")
        require(message["content"], "messages: all messages must have non-empty content")
        if role == "assistant" != previous:  # neighbours of one role count as one turn
            pairs.settled()
        for block in blocks(message):
            if block["type"] == "tool_use":
                require(role == "assistant", "tool_use blocks can only be in assistant messages")
                require(isinstance(block["input"], dict), "tool_use.input: Input should be a valid dictionary")
                pairs.call(block["id"], block["name"])
            elif block["type"] == "tool_result":
                require(role == "user", "tool_result blocks can only be in user messages")
                require(
                    block.get("content") or not block.get("is_error"), "content cannot be empty if is_error is true"
                )
                pairs.result(block["tool_use_id"])
            elif role != "assistant":
                pairs.settled()
        previous = role
    pairs.settled()


class Binding:
    """Signs thinking for one conversation. It keeps no state, so a signature outlives its server."""

    def __init__(self, body):
        self.digest, self.last, self.broken = hashlib.sha256(), "", False
        for block in [*parts(body.get("system")), *body.get("tools", [])]:
            self.add("prefix", block)
        for message in body["messages"]:
            for block in blocks(message):
                if block["type"] == "thinking":
                    self.verify(block)
                else:
                    self.add(message["role"], block)

    def add(self, role, block):
        self.digest.update(json.dumps([role, self.bound(block)], sort_keys=True).encode())

    def bound(self, block):
        kept = {key: value for key, value in block.items() if key != "cache_control" and value is not None}
        if block.get("type") == "tool_result":
            kept["content"] = [self.bound(inner) for inner in blocks(block)]
        if "input" in block:
            kept["input"] = json.dumps(block["input"])  # here the order of keys counts
        return kept

    def seal(self, thinking):
        return hashlib.sha256(self.digest.digest() + json.dumps(thinking).encode()).hexdigest()[:24]

    def sign(self, thinking):
        return f"{self.seal(thinking)}.{self.last}"

    def verify(self, block):
        seal, _, before = block["signature"].partition(".")
        if seal == self.seal(block["thinking"]) and self.last in ("", before):  # only the front may be dropped
            self.last = seal
        else:
            self.broken = True


def stream(say, request, input_tokens):
    usage = {
        "input_tokens": input_tokens - say.cached_tokens,
        "cache_read_input_tokens": say.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": 1,
    }
    message = {"id": fresh_id("msg"), "type": "message", "role": "assistant", "model": request.model, "content": []}
    yield {"type": "message_start", "message": message | {"stop_reason": None, "stop_sequence": None, "usage": usage}}
    yield {"type": "ping"}
    index = 0
    if say.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in say.pieces(say.reasoning)]
        deltas.append({"type": "signature_delta", "signature": Binding(request.body).sign(say.reasoning)})
        yield from stream_block(index, {"type": "thinking", "thinking": "", "signature": ""}, deltas)
        index += 1
    if say.sources:
        use = {"type": "server_tool_use", "id": fresh_id("srvtoolu"), "name": "web_search", "input": {}}
        yield from stream_block(index, use, [{"type": "input_json_delta", "partial_json": '{"query": "q"}'}])
        page = {"type": "web_search_result", "title": "Page", "encrypted_content": "sealed"}
        found = [page | {"url": url} for url in say.sources]
        result = {"type": "web_search_tool_result", "tool_use_id": use["id"], "content": found}
        yield from stream_block(index + 1, result, [])
        index += 2
    if say.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in say.pieces(say.text)]
        yield from stream_block(index, {"type": "text", "text": ""}, deltas)
        index += 1
    yield AFTER_TEXT
    for position, call in enumerate(say.calls, index):
        pieces = [] if call.arguments == "{}" else say.pieces(call.arguments)  # no arguments, no JSON
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *pieces]]
        block = {"type": "tool_use", "id": fresh_id("toolu"), "name": call.name, "input": {}}
        yield from stream_block(position, block, deltas)
    stop = STOPS[say.finish] if say.finish else "tool_use" if say.calls else "end_turn"
    usage = dict.fromkeys(usage) | {"output_tokens": say.output_tokens}
    yield {"type": "message_delta", "delta": {"stop_reason": stop, "stop_sequence": None}, "usage": usage}
    yield BEFORE_CLOSE
    yield {"type": "message_stop"}


def stream_block(index, block, deltas):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}
