"""/tokenize and /detokenize, in vLLM's shapes."""

from ..limits import Json
from ..service import Service
from .chat import read_chat
from .fields import Fields, read_token_ids


def tokenize(body: Fields, service: Service) -> Json:
    with_names, is_chat = body.get("return_token_strs", bool), body.value.get("messages") is not None
    prompt = read_chat(body) if is_chat else body.text("prompt")
    special = body.one_of("add_special_tokens", False, *[True] * (not is_chat))
    body.close()
    ids = service.tokenize(prompt, special is not False)
    names = [service.vocabulary.name(token) if token < service.size else "" for token in ids] if with_names else None
    return {"count": len(ids), "max_model_len": service.context_length, "tokens": ids, "token_strs": names}


def detokenize(body: Fields, service: Service) -> Json:
    ids = read_token_ids(body, "tokens", body.array("tokens", required=True), service.size)
    body.close()
    return {"prompt": service.decode(ids)}
