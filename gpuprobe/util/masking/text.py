"""Hides credentials in free text, such as a log, where no allow-list can tell what is harmless.

It takes time in proportion to the text: no pattern may scan far, fail, and be tried again nearby.
Line breaks stay, and so do quotes and brackets, since the text may be read as JSON or a repr.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

MASK = "***"
ANY_KEY = ""

# As a terminal gets them, and as JSON and Python write them.
_COLOUR = re.compile(r"(?:\x1b|\\{1,2}(?:u001[bB]|x1[bB]|033))(?:\[[0-9;:]{0,40}[mK]|\(B)")
_QUOTE = r"""\\{0,7}["']"""
_NAME = (
    r"(?:key(?:[-_]id)?|(?:(?<=api)|(?<=api[-_]))keys|token|secrets?|passw(?:or)?ds?|passphrase"
    r"|credentials?|auth|authorization|cookie|passcode|jwt|(?<=[_;])pwd|(?<=access[-_])tokens"
    r"|(?-i:pwd|(?<=[A-Z_])PASS|(?<=_)PAT)|(?:(?<=db[-_])|(?<=user[-_])|(?<=redis[-_]))pass"
    r"""|(?<=["'])pass)(?:[-_](?:b|base|value|\d{1,2})|(?-i:_[A-Z]{1,12}(?==\D|=\d+[A-Za-z])))?"""
)
# Names of a model's own tokens, and figures such as "time per output token".
_NOT_AFTER = "bos eos pad unk sep cls mask per first output cache"
_HARMLESS = "".join(f"(?<!{word}[-_ ])" for word in _NOT_AFTER.split())
# SGLang counts tokens in every line of its log: "#token: 44, #new-token: 7".
_HARMLESS += r"(?!(?<!_)token: \d{1,9}(?:[,\s]|$))"
_SCHEME = (
    r"(?:(?:bearer|basic|token|digest|negotiate|ntlm|oauth|aws|splunk|(?:api-?|shared)?key)"
    r"(?:[ \t]{1,8}|%20))?"
)
_STOP = r""",;&"')\]}"""
# Whatever is not closed reaches to the end of its line.
_STRING = (
    r"""[bru]?(?:"(?:[^"\\\r\n]|\\.)*"?|'(?:[^'\\\r\n]|\\.)*'?"""
    r"""|(?P<%s>\\{1,7}["'])(?:(?!(?P=%s))(?:\\{1,16}.|[^\\\r\n]))*(?P=%s)?)"""
)
# A password may hold the very marks that end a value, so they end it only before another name.
_BARE = (
    rf"""(?:[^\s{_STOP}\\]|\\(?!["'\\n])"""
    rf"""|[{_STOP}]{{1,4}}(?=[^\s{_STOP}\\])(?![\w.-]{{1,40}}\\?[=:"']))+"""
)
_ITEM = r"""(?:"[^"\r\n]{0,300}"|'[^'\r\n]{0,300}'|[^])}\r\n])"""
_IN_BRACKETS = rf"(?:\w{{0,20}}\(|\[|\{{)(?:[(\[{{]{_ITEM}*[])}}]?|{_ITEM})*[])}}]?"


def _string(group: str) -> str:
    return _STRING.replace("%s", group)


# As `set -x` and shlex write a value that holds a quote.
_IN_PIECES = r"""'[^'\r\n]*'(?:(?:\\'|"'")'[^'\r\n]*')+"""
_VALUE = rf"(?:{_IN_PIECES}|{_string('a')}|{_IN_BRACKETS}(?:(?![{_STOP}]){_BARE})?|{_BARE})"
_RANDOM_WORD = r"(?!0x)(?=[\w+/-]{0,40}?(?:\d[a-z]|[a-z]\d))[\w+/-]{8,200}={0,2}(?![\w+/-]|\.\w)"
_AFTER_ITS_NAME = re.compile(
    rf"(?=[ktspcaj])(?={_NAME}){_HARMLESS}(?P<before>{_NAME}(?:"
    # name=value, and "name": "value". The quote in {"message": "Bad token:", "code": 1} opens none.
    rf"(?:{_QUOTE}\]?)?[ \t]{{0,80}}(?:=>|:?=(?!=)|:(?!:))[ \t]{{0,80}}"
    rf"""(?!["'](?:, ?["']|\}}\s))(?!(?:none|null|true|false)(?![^\s{_STOP}\\])){_SCHEME}"""
    # ("name", "value"), and {"name": "HF_TOKEN", "value": "..."}
    rf"|{_QUOTE} ?,\s{{0,40}}(?:{_QUOTE}value{_QUOTE}: ?)?(?:bytearray\()?"
    rf"(?=b?{_QUOTE}(?!--|value{_QUOTE}:))"
    # In a sentence or a table, only its look tells a key from the next word.
    rf"|(?: is| was| provided)?(?:[^\w\n*]{{1,80}}|%3D)(?={_RANDOM_WORD})"
    rf"| set by environment to ))(?P<value>{_VALUE})",
    re.IGNORECASE,
)
# A variable's password reaches to the next blank, whatever marks it holds.
_IN_A_VARIABLE = re.compile(
    rf"(?P<before>(?:PASSW(?:OR)?D|_PWD|PASS|SECRET)=)"
    rf"(?!(?:\w{{0,20}}\(|[\[{{])?b?{_QUOTE}|None\b)"
    rf"""(?P<value>(?:(?!{_QUOTE}[])}}]{{0,4}}[,:][ "']|\\[nr]|[,;&][A-Z_]{{2,40}}=)\S)*"""
    rf"[^\s{_STOP}\\])"
)
_FLAG = rf"--(?!-)(?:(?:[\w.]|-(?!-)){{0,80}}?{_HARMLESS}{_NAME}|api(?:[-_]ke?)?|hf[-_]t[oke]*)"
_GAP = r"(?:[ \t]|\\\n)+"
# --api-key takes several values, up to the next flag.
_AFTER_ITS_FLAG = re.compile(
    rf"""(?P<before>{_FLAG}(?:=|{_GAP}))(?!["']?-[-a-z]|\\\n)"""
    rf"(?P<value>{_VALUE}(?: (?!-){_RANDOM_WORD})*)",
    re.IGNORECASE,
)
_IN_A_LIST_OF_ARGUMENTS = re.compile(
    rf"(?P<before>{_FLAG}{_QUOTE})(?P<value>(?:, ?(?!{_QUOTE}-[-a-z]){_string('a')})+)",
    re.IGNORECASE,
)
_WHOLE_HEADER = re.compile(
    r"""(?P<before>cookie: ?|authorization: ?(?:digest|oauth|aws4\S{0,20}) )"""
    r"""(?P<value>[^\s'"\\][^\r\n'\\]*)""",
    re.IGNORECASE,
)
_AFTER_A_SIGN = re.compile(
    r"(?P<before>(?i:bearer)(?:[ \t]{1,8}|%20|[:=] ?)"
    r"(?!(?:[Tt]okens?|auth[a-z]*|scheme|header|prefix|of|is)(?![\w.~+/=-]))"
    r"|(?i:basic)[ \t]{1,8}(?=[A-Za-z\d+/]{8})(?=.[a-z]{0,12}[A-Z\d])(?![A-Z]+\b)"
    r"|[?&](?:sig|code|sas|jwt|pass|pwd)=|[?&-][Ss]ignature="
    r"| (?:-u ?|--user[ =])[\"']?[\w.@-]{1,64}:(?!\d+\b))"
    rf"(?P<value>{_string('a')}|{_BARE})"
)
_BY_ITS_LOOK = re.compile(
    r"(?=[hsnAgxeypd])(?:(?<![A-Za-z\d])|(?<=\\[nt]))(?P<before>)(?P<value>hf_[A-Za-z\d]{30,}"
    r"|(?:sk-|nvapi-|glpat-|github_pat_|xox[abeprs]-|AIza|xai-|pypi-Ag|dckr_pat_)[\w-]{20,}"
    r"|(?:gh[pousr]_|gsk_|npm_|sk_live_|sk_test_)[A-Za-z\d]{20,}|A[KS]IA[A-Z\d]{16}\b"
    r"|(?:eyJ|ya29\.|hvs\.)[\w.-]{20,})"
)
_BEGINNINGS = (
    "hf_ sk- nvapi- glpat- _pat_ xox aiza xai- pypi-ag ghp_ gho_ ghu_ ghs_ ghr_ gsk_ npm_ sk_live_ "
    "sk_test_ akia asia eyj ya29. hvs."
)
_BREAK = r"(?:\s|\\{1,4}[rn]){1,20}"
_PRIVATE_KEY = re.compile(
    rf"(BEGIN [A-Z ]{{0,20}}PRIVATE KEY-----)((?:{_BREAK}[A-Za-z\d+/=]{{16,}})+"
    rf"(?:{_BREAK}[A-Za-z\d+/=]{{1,15}}(?={_BREAK}-----END))?)"
)
# JSON may escape its slashes, and a password may hold a few blanks.
_URL = re.compile(
    r"(?:(?<=://)|(?<=:\\/\\/))"
    r"""([\w.-]{0,64}:(?!\d+\b)(?:[^\s@/"']{1,40} ){1,4}[^\s@/"']{1,40}@|(?:(?!://)\S)+)"""
)
_HOST_AND_PORT = re.compile(
    r"""[\w.-]*:\d{1,5}(?:["']|,[\w.-]+:)|(?:localhost|[\w-]*\.[\w.-]*):\d{1,5}/|\["""
)
_NAMES = ("key", "token", "secret", "pass", "pwd", "credential", "auth", "cookie", "jwt", "_pat")
# Most text has none of these, and a plain search is many times as fast as a pattern.
_RULES = (
    (("cookie:", "authorization:"), _WHOLE_HEADER),
    (("'--", '"--'), _IN_A_LIST_OF_ARGUMENTS),
    (("pass", "pwd=", "secret="), _IN_A_VARIABLE),
    (_NAMES, _AFTER_ITS_NAME),
    (("--",), _AFTER_ITS_FLAG),
    (("bearer", "basic", "?", "&", "ignature=", " -u", " --user"), _AFTER_A_SIGN),
    (_BEGINNINGS.split(), _BY_ITS_LOOK),
)
_ONE_STRING = re.compile(_string("a"))
_STRING_PARTS = re.compile(rf"([bru]?({_QUOTE}){_SCHEME})(.*?)(\2?)", re.IGNORECASE | re.DOTALL)
_BEFORE_ANY_KEY = (
    r"(?:key|secret|password|bearer|credential|authorization)s?(?: is| was)?[^\w\n*]{1,8}"
    r"|token(?: is | was |[^\w\n ]{1,4} ?)"
    # Among several keys.
    r"|api[-_]keys?(?: [^\s-]\S{0,200}){1,8} "
)


def only_after(name: str, value: str) -> str:
    """A secret that is a word of ordinary text too. No argument or variable holds a NUL."""
    return f"{name}\0{value}"


@lru_cache(maxsize=1024)
def _in_its_place(name: str, value: str) -> re.Pattern[str]:
    label = "[-_]".join(map(re.escape, re.split("[-_]", name)))
    label += r"(?: set by environment to |[^\w\n]{1,8})"
    before = _BEFORE_ANY_KEY if name == ANY_KEY else label
    # A count of SGLang's is no key, and neither is the name of the next field.
    return re.compile(
        rf"""(?!token: \d)((?i:{before}))(?<![-#]){re.escape(value)}(?![\w=]|-\w|['"]:)"""
    )


def _without_secret(text: str, secret: str) -> str:
    name, is_placed, value = secret.rpartition("\0")
    if value not in text:
        return text
    if is_placed:
        return _in_its_place(name, value).sub(rf"\1{MASK}", text)
    if value.isdigit():  # It may be a part of a time or a size.
        return re.sub(rf"(?<!\d)(?<!\d\.){value}(?!\d)", MASK, text)
    if value.isalpha() and len(value) < 12:  # It may be a part of a word, or a name.
        alone = rf"(?:(?<![A-Za-z_])|(?<=\\[nt])){value}(?![a-z_]|=\S|\.py\b)"
        return re.sub(alone, MASK, text)
    return text.replace(value, MASK)


def _masked_string(string: re.Match[str]) -> str:
    parts = _STRING_PARTS.fullmatch(string[0])
    return f"{parts[1]}{parts[3] and MASK}{parts[4]}" if parts else MASK


def _masked_value(found: re.Match[str]) -> str:
    value = found["value"]
    rest = _ONE_STRING.sub("", value)
    if re.fullmatch(r"(?:\w{0,20}\(|[\[{])?[\s,:]*[])}]?", rest):  # It is made of strings alone.
        return found["before"] + _ONE_STRING.sub(_masked_string, value)
    return found["before"] + MASK


def _user_of(url: re.Match[str]) -> tuple[str, str]:
    """What may stay, and what is secret. A password may hold anything, even an @ or a slash."""
    user = url[1].rpartition("@")[0]
    name, _, password = user.partition(":")
    if re.search(r"""[/?#"']""", name) or _HOST_AND_PORT.match(user):
        return "", ""
    # A long name, or one with no password, is a token.
    return (f"{name}:", password) if password and len(name) < 16 else ("", user)


def _masked_url(url: re.Match[str]) -> str:
    kept, secret = _user_of(url)
    return f"{kept}{MASK}{url[1][len(kept + secret) :]}" if secret else url[0]


def _masked_key_file(found: re.Match[str]) -> str:
    return found[1] + re.sub(r"(\\+[rn])|[A-Za-z\d+/=]+", lambda part: part[1] or MASK, found[2])


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Only these, and nothing by its look."""
    for secret in secrets:
        text = _without_secret(text, secret)
    return text


def _masked(text: str, secrets: Sequence[str]) -> str:
    text = mask_secrets(text, (secret for secret in secrets if "\0" not in secret))
    if "@" in text:
        text = _URL.sub(_masked_url, text)
    folded = text.casefold()
    for signs, pattern in _RULES:
        if any(sign in folded for sign in signs):
            text = pattern.sub(_masked_value, text)
    if "private key" in folded:
        text = _PRIVATE_KEY.sub(_masked_key_file, text)
    # Last, since the rules above would take a masked "Bearer" or flag for the value.
    return mask_secrets(text, (secret for secret in secrets if "\0" in secret))


def mask_text(text: str, secrets: Sequence[str] = ()) -> str:
    """`secrets` are from `find_secrets`. A line that held one loses its colours."""
    plain = _COLOUR.sub("", text) if "\x1b" in text or "\\" in text else text
    masked = _masked(plain, secrets)
    if len(plain) == len(text):
        return masked
    lines = zip(text.split("\n"), plain.split("\n"), masked.split("\n"), strict=True)
    return "\n".join(given if bare == done else done for given, bare, done in lines)


def credentials_in(text: str) -> Iterator[str]:
    """Those that `mask_text` knows by what stands around them."""
    for url in _URL.finditer(text):
        yield _user_of(url)[1]
    for _, pattern in _RULES:
        for found in pattern.finditer(text):
            strings = [string[0] for string in _ONE_STRING.finditer(found["value"])]
            parts = filter(None, map(_STRING_PARTS.fullmatch, strings))
            yield from [part[3] for part in parts] or [found["value"]]
