"""What a server says of a request that it refused."""

import json


def message_in(reply: bytes) -> str:
    text = reply.decode(errors="replace")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for name in ("error", "message", "detail"):
        found = found.get(name) or found if isinstance(found, dict) else found
    return found if isinstance(found, str) else text
