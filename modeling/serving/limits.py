"""The limits on a request, the error that refuses one, and reading JSON within those limits."""

from typing import Any, TypeAlias

import numpy as np
from pydantic_core import from_json

Json: TypeAlias = Any

MAX_BODY_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_CONTAINERS, MAX_KEYS, MAX_VALUES = 100_000, 250_000, 1_100_000
MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES, MAX_PROPERTIES = 512 * 2**10, 2000  # the second is for one object
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_N = 128
MAX_CHOICES = 1024
MAX_TOTAL_PROMPT_TOKENS = 2**22
MAX_TOP_LOGPROBS = 20

_NO_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},:')


class RequestError(ValueError):
    """`param` names the field that is at fault, and `code` is OpenAI's for this kind of error."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def read_json(data: bytes, name: str = "The body") -> Json:
    """Measures the structure first: a parser holds the GIL, for seconds if it has to build millions of objects."""
    outline = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE), np.uint8)
    outline = outline[~np.logical_xor.accumulate(outline == ord('"'))]
    opens, closes = (outline | 32) == ord("{"), (outline | 32) == ord("}")  # that bit turns a bracket into a brace
    for marks, most, what in (
        (opens, MAX_CONTAINERS, "objects and arrays"),
        (outline == ord(":"), MAX_KEYS, "keys"),
        (outline == ord(","), MAX_VALUES, "values"),
    ):
        if np.count_nonzero(marks) > most:
            raise RequestError(f"{name} has more than {most:,} {what}. Send less in one request.")
    if np.cumsum(np.where(opens[opens | closes], 1, -1), dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise RequestError(f"{name} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise RequestError(f"{name} is not JSON in UTF-8: {error}.") from None
