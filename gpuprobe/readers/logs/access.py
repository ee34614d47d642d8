"""The HTTP server's access lines. There may be millions, so they are counted and not parsed."""

import re

HEALTH_PATH = r"/(?:health(?:_generate)?|ping|ready)\b"
GENERATING_PATH = "/health_generate"
_COLOUR = rb"(?:\x1b\[\d+m)?"
_OK = rb'[^\s"]*(?: HTTP/[\d.]+)?%s" %s200' % (_COLOUR, _COLOUR)
_ANSWER = re.compile(
    rb"POST (?:/\w+)*/(?:completions|generate|responses|messages|embeddings|encode|pooling|score"
    rb"|rerank|classify|transcriptions|invocations)\b" + _OK
)
_USUAL_ANSWERS = (b'/completions HTTP/1.1" 200', b'/generate HTTP/1.1" 200')


def count_answers(lines: bytes) -> int:
    """To requests that need the model. A stream's line comes as it begins, any other's after."""
    posts, usual = lines.count(b"POST /"), 0
    for sign in _USUAL_ANSWERS:
        if usual < posts:
            usual += lines.count(sign)
    return posts if usual >= posts else len(_ANSWER.findall(lines))


def passes_health_check(lines: bytes, path: str | None = None) -> bool:
    """One path may pass while another fails, since only some run the model."""
    wanted = rf"(?:{re.escape(path)}|{GENERATING_PATH})\b" if path else HEALTH_PATH
    return bool(re.search(rb"(?:GET|POST) " + wanted.encode() + _OK, lines))
