"""What the model server's two OpenAI formats have in common: errors and the list of models."""

from tests.support.model_script import Fail

MODELS = ("gpt-6.2-sol", "gpt-6.1-terra", "gpt-6-luna")
CREATED = 1767225600


def error(fail):
    kind = "server_error" if fail.status >= 500 else "requests" if fail.status == 429 else "invalid_request_error"
    code = fail.code or ("rate_limit_exceeded" if fail.status == 429 else None)
    return {"error": {"message": fail.message, "type": kind, "param": None, "code": code}}


def wrong_key():
    return Fail(401, "Incorrect API key provided.", code="invalid_api_key")


def unknown_model(model):
    return Fail(404, f"The model `{model}` does not exist or you do not have access to it.", code="model_not_found")


def model_info(model, window):
    """Unlike Anthropic's, it does not tell the window."""
    return {"id": model, "object": "model", "created": CREATED, "owned_by": "system"}


def model_list(window):
    return {"object": "list", "data": [model_info(model, window) for model in MODELS]}
