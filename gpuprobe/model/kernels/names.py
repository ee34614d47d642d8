"""A kernel's name in full, and the part of it that says what the kernel does."""

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

# Older runtimes do not know the 16-bit floats. Types that no kernel uses stand in for them.
_STAND_INS = (("DF16b", "Dd", "decimal64", "__bf16"), ("DF16_", "Df", "decimal32", "_Float16"))
_RETURN_TYPE = re.compile(r"void |(?:typename )?std::enable_if<.*?>::type (?=\w)")
_UNNAMED_NAMESPACE = re.compile(r"(?:\(anonymous namespace\)|<unnamed>|_GLOBAL__N_\w*)::")
_IDENTIFIER = re.compile(r"(?<!\w)[A-Za-z_]\w*(?:::\w+)*")
# A literal, a reference to an earlier name, or the length of an identifier.
_MANGLED_TOKEN = re.compile(r"L[a-z]n?[0-9]+E|[STA][0-9A-Z]*_|DF16|(?P<length>[0-9]{1,4})")
_NAMESPACES = ("vllm", "flash", "cutlass", "gemm", "kernel")
# These run whatever their template arguments name.
_LAUNCHERS = re.compile(r"cutlass::(?:Kernel\d?|device_kernel)|ck_tile::kentry")
_LOOPS = re.compile(r"at::native::(?:\w*elementwise\w*|reduce_kernel|multi_tensor_apply_kernel)")
_PLUMBING = re.compile(
    r"(?:void|bool|char|short|int|long|unsigned|signed|float|double|const|true|false|lambda"
    r"|operator|instance|__\w+|(?:c10|std)::.*|.*\b(?:enable_sm\w+|gpu_\w*kernel\w*|ReduceOp"
    r"|Tensor(?:Iterator|List)\w*|\w+_and_transform|CUDAGeneratorImpl|[AB]?(?:Un|Bin)aryFunctor))"
)


@cache
def _demangler() -> Callable[[str], str | None]:
    try:
        demangle, free = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"], ctypes.CDLL(None).free
    except (OSError, AttributeError):
        return lambda _: None
    demangle.argtypes = [ctypes.c_char_p, *[ctypes.c_void_p] * 3]
    demangle.restype = ctypes.c_void_p
    free.argtypes, free.restype = [ctypes.c_void_p], None

    def call(name: str) -> str | None:
        if not (address := demangle(name.encode(), None, None, None)):
            return None
        text = ctypes.string_at(address).decode(errors="replace")
        free(address)
        return text

    return call


@lru_cache(maxsize=4096)
def demangled(name: str) -> str:
    """Or the name as it is, if it is not mangled or the C++ runtime cannot read it."""
    if not (name.startswith("_Z") and name.isascii() and name.isprintable()):
        return name
    symbol = name.removesuffix(".kd")  # ROCm's kernel descriptor
    if text := _demangler()(symbol):
        return text
    for code, stand_in, _, _ in _STAND_INS:
        symbol = symbol.replace(code, stand_in)
    if not (text := _demangler()(symbol)):
        return name
    for _, _, shown, meant in _STAND_INS:
        text = text.replace(shown, meant)
    return text


def short_name(name: str) -> str:
    """With namespaces, and without the types that would mislead a reader or a pattern."""
    text = demangled(name)
    function, arguments = _split_mangled(text) if text.startswith("_Z") else _split(text)
    is_launcher = _LAUNCHERS.fullmatch(function)
    if is_launcher or _LOOPS.fullmatch(function):
        work = next((word for word in arguments if not _PLUMBING.fullmatch(word)), None)
        if work:
            return work if is_launcher else f"{function}<{work.rpartition('::')[2]}>"
    # CuTe's names go on with the types of their arguments.
    return function.partition("_object_at_")[0] or text


def _split(text: str) -> tuple[str, Iterator[str]]:
    """The function, and the names in its template arguments. The text may have been cut short."""
    text = _UNNAMED_NAMESPACE.sub("", text)
    if returns := _RETURN_TYPE.match(text):
        text = text[returns.end() :]
    function = re.split(r"[<(]", text, maxsplit=1)[0]
    rest = text[len(function) :] if text[len(function) :].startswith("<") else ""
    return function.strip(), (match[0] for match in _IDENTIFIER.finditer(rest))


def _split_mangled(text: str) -> tuple[str, Iterator[str]]:
    """As `_split`, for what the runtime cannot read. Each identifier follows its length."""
    function: list[str] = []
    arguments: list[str] = []
    position, in_function = 0, True
    while match := _MANGLED_TOKEN.search(text, position):
        in_function &= text[position : match.start()] in ("", "L", "_Z", "_ZL", "_ZN")
        position = match.end() + int(match["length"] or 0)
        if match["length"]:
            (function if in_function else arguments).append(text[match.end() : position])
    # A namespace that is spelled out among the arguments is not the work.
    arguments = [word for word in arguments if word not in _NAMESPACES]
    return _UNNAMED_NAMESPACE.sub("", "::".join(function)), iter(arguments)
