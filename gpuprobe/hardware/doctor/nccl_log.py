"""What NCCL says under NCCL_DEBUG=INFO, alone or among a server's lines."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import msgspec

from gpuprobe.engines.own_allreduce import CUSTOM_ALLREDUCE_OFF
from gpuprobe.util.masking import mask_setting, mask_text

# In the order of NCCL's numbers, which older releases log in place of names.
_ALGORITHMS = ("Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT")
_PROTOCOLS = ("LL", "LL128", "Simple")
SYMMETRIC = "Symmetric"
_MOST_WARNINGS, _LONGEST_TEXT, _HEAD_CHARACTERS = 20, 300, 200

# Processes share one stream, so a message may begin anywhere in a line, even in another message.
_MESSAGE = re.compile(r"NCCL (INFO|WARN|version):?[ \t](?=(.{0,1000}))")
_HEAD = re.compile(r"(?<![\w.-])([\w.-]+):(\d+):\d+ \[-?\d+\] (?:\S+ ){0,2}$")
# People cut or change the host before they pass a log on, so a warning needs none. It is prose
# only if plain words stand on both sides, or a quotation ends with it.
_ENDS_IN_A_WORD = re.compile(r"(?:^|\s)[A-Za-z]+ [`'\"]?$")
_GOES_ON_AS_PROSE = re.compile(r"[a-z]+[.,?]?(?:\s|$)")
_ENDS_A_QUOTATION = re.compile(r"[`'\"|]|\s*$")
# What torch and the engines say of NCCL's errors, whatever NCCL_DEBUG is.
_ERROR = re.compile(
    r"Watchdog caught collective operation timeout.*|NCCL error(?: in)?: .*"
    r"|NCCL communicator was aborted.*"
    r"|nccl(?:UnhandledCudaError|(?:System|Internal|Remote)Error|Invalid(?:Usage|Argument)): .*"
)
_NEXT_MESSAGE = re.compile(r"[\w.-]{1,64}:\d+:\d+ \[-?\d+\] .*| \[repeated \d+x across cluster.*")
_NUMBER = r"(\d{1,18})"
_END = rf"{_NUMBER}(?:\[\w+\])?"
_CONNECTION = rf"(?:Channel|Ring) (\d+)(?:/\d+)? : {_END} -> {_END} (?:\[\w+\] )?via (.+)"
# From NCCL 2.27, with nWorks from 2.28. Copy engines are logged from 2.29.
_SYMMETRIC_KERNEL = (
    rf"(\w+) \[Symmetric\]: {_NUMBER} Bytes -> Kernel (\w+) nchannels "
    rf"(?:\d+ nthreads \d+ nWorks {_NUMBER})?"
)
_COPY_ENGINE = (
    rf"(\w+) \[(Copy Engine|Hierarchical CE)\]: {_NUMBER} Bytes -> "
    r"(cudaMemcpy(?:; CE synchronization with NVLS)?|RMA proxy \+ CE)"
)
_TRANSPORT = re.compile(
    r"P2P/(?:direct pointer|IPC|CUMEM|MNNVL|indirect)?(?:/read)?|SHM(?:/direct|/CE){0,2}"
    r"|NET/[A-Za-z][\w ]*(?=/)|direct shared memory"
)
_INIT = (
    rf".{{0,60}}?comm (\w+) rank {_NUMBER} nranks {_NUMBER} "
    r"(?:.{0,40}?busId (\w+) commId (\w+) |.*?)- Init (START|COMPLETE)"
)
# NCCL warns of these where it has no InfiniBand, or not all of it, and carries on.
_HARMLESS = re.compile(
    r"libibverbs|libmlx5|ibv_get_device_list|ibv_open_device|NET/IB : Unable to open device"
    r"|NET/OFI .*(?:initiali|provider)"
)
_FOLDED = re.compile(r"NCCL INFO .{0,1000}\[repeated \d+x across cluster")
_CUSTOM_ALLREDUCE_OFF = re.compile(rf"{CUSTOM_ALLREDUCE_OFF}[^.\n]+")


class Transport(msgspec.Struct):
    kind: str  # "P2P", "SHM" or "NET"
    name: str
    pairs: list[tuple[int, int]]  # from rank, to rank
    channels: int


class Choice(msgspec.Struct):
    collective: str | None
    algorithm: str  # or "Symmetric", "Copy Engine" or "Hierarchical CE"
    protocol: str  # or, for those, the kernel or the way of copying
    # Null if NCCL logged only the sums of grouped calls.
    min_bytes: int | None = None
    max_bytes: int | None = None
    calls: int = 0


class NcclLog(msgspec.Struct):
    versions: list[str]
    hosts: list[str]
    is_one_host: bool  # it shows that no communicator has a rank elsewhere
    is_deduplicated: bool  # by Ray, which drops lines that differ only in their numbers
    # Each of these three has every value that some communicator had.
    ranks: list[int]
    nodes: list[int]
    channels: list[int]
    paths: list[str]  # the worst path within a node, of each ring or tree that NCCL found
    transports: list[Transport]
    choices: list[Choice]
    variables: list[tuple[str, str]]
    warnings: list[str]  # but for those of a lack of InfiniBand
    unfinished_ranks: list[int]  # on which a communicator began its set-up and did not end it
    custom_allreduce_off: list[str]  # the engine's own words


class NcclLogReader:
    def __init__(self) -> None:
        self.messages_read = 0
        self.connections_read = self.ends_read = 0  # those of a communicator's set-up
        self.errors: dict[str, None] = {}
        self._texts: dict[str, set[str]] = defaultdict(set)
        self._numbers: dict[str, set[int]] = defaultdict(set)
        self._hosts: dict[str, set[str]] = defaultdict(set)  # by pid
        self._pairs: dict[str, set[tuple[int, int]]] = defaultdict(set)
        self._channels: dict[str, set[int]] = defaultdict(set)
        self._choices: dict[tuple[str | None, str, str], Choice] = {}
        self._variables: dict[tuple[str, str], None] = {}
        self._warnings: dict[str, None] = {}
        self._starting: dict[tuple[str, int], str | None] = {}  # its id, by address and rank
        self._completed: set[str | None] = set()
        self._gpus: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)  # by id and size
        self._is_deduplicated = False
        rules: dict[str, Callable[..., object]] = {
            _CONNECTION: self._connection,
            rf"(?:(\w+): )?{_NUMBER} Bytes -> Algo (\w+) proto (\w+) ": self._choice,
            _SYMMETRIC_KERNEL: self._symmetric_kernel,
            _COPY_ENGINE: lambda what, how, size, way: self._count((what, how, way), int(size)),
            rf"{_NUMBER} coll channels": self._number("channels"),
            rf"Channel \d+/{_NUMBER} : +\d+(?: +\d|\s*$)": self._number("channels"),
            rf"comm \w+ rank \d+ nRanks {_NUMBER} nNodes {_NUMBER} ": self._shape,
            _INIT: self._init,
            # A search that failed leaves no channel, or a made-up path at 0.1 GB/s.
            r"Pattern [1-4], (?!.{0,40}(?:nChannels 0,|(?:bw|speed) 0\.1))"
            r".*?, type ([A-Z0-9]{3})/": self._texts["paths"].add,
            r"(NCCL_\w+) set by environment to (.*)": self._variable,
        }
        self._rules = [(re.compile(pattern), action) for pattern, action in rules.items()]
        self._any_rule = re.compile("|".join(rules))

    def feed(self, lines: str) -> None:
        if "across cluster" in lines and _FOLDED.search(lines):
            self._is_deduplicated = True
        if "disabled " in lines:
            reasons = _CUSTOM_ALLREDUCE_OFF.findall(lines)
            self._texts["custom"].update(words[:_LONGEST_TEXT] for words in reasons)
        if any(sign in lines for sign in ("Watchdog", "NCCL error", "NCCL comm", "nccl")):
            for said in _ERROR.findall(lines)[: _MOST_WARNINGS - len(self.errors)]:
                self.errors[mask_text(said[:1000].strip())[:_LONGEST_TEXT]] = None
                self.messages_read += 1
        for found in _MESSAGE.finditer(lines):
            level, text = found.groups()
            if level == "version":
                self._texts["versions"].update(re.findall(r"^\d+\.\d+\.\d+(?:\+cuda[\d.]+)?", text))
                continue
            if level == "INFO" and not self._any_rule.match(text):
                self.messages_read += lines.endswith("] ", 0, found.start())
                continue
            if "NCCL " in text or "[repeated" in text:
                text = _NEXT_MESSAGE.sub(self._kept_of_glued, text)
            rule = next(((m, do) for p, do in self._rules if (m := p.match(text))), None)
            at, near = found.start(), max(found.start() - _HEAD_CHARACTERS, 0)
            before = lines[max(lines.rfind("\n", near, at), near) : at]
            head = _HEAD.search(before)
            if not head and not rule and _is_prose(before, text):
                continue
            self.messages_read += 1
            if head:
                self._hosts[head[2]].add(head[1])
            if level == "WARN":
                self._warn(text)
            elif rule:
                rule[1](*rule[0].groups())

    def _kept_of_glued(self, found: re.Match[str]) -> str:
        """The end of one message runs into the next one's host name."""
        word = found[0].partition(":")[0]
        hosts = [host for names in self._hosts.values() for host in names if word.endswith(host)]
        return word.removesuffix(min(hosts, key=len)) if hosts else ""

    def _warn(self, text: str) -> None:
        text = mask_text(text.strip())[:_LONGEST_TEXT]
        if text and len(self._warnings) < _MOST_WARNINGS and not _HARMLESS.search(text):
            self._warnings[text] = None

    def _number(self, name: str) -> Callable[[str], None]:
        return lambda value: self._numbers[name].add(int(value))

    def _shape(self, ranks: str, nodes: str) -> None:
        if int(ranks) > 1:  # A rank alone communicates with nobody.
            self._numbers["nodes"].add(int(nodes))
        self._numbers["ranks"].add(int(ranks))

    def _init(
        self, address: str, rank: str, ranks: str, gpu: str, name: str | None, stage: str
    ) -> None:
        """A communicator that was split from another has no `name`."""
        self._numbers["ranks"].add(int(ranks))
        if name:
            self._gpus[name, int(ranks)][int(rank)] = gpu
        if stage == "START":
            self._starting[address, int(rank)] = name
        else:
            self._starting.pop((address, int(rank)), None)
            self._completed.add(name)
            self.ends_read += 1

    def _unfinished_ranks(self) -> list[int]:
        """Set-up ends in a barrier, so one rank's end stands for those whose lines were lost."""
        if self._is_deduplicated and self._completed:
            return []
        ended = self._completed - {None}
        return sorted({rank for (_, rank), name in self._starting.items() if name not in ended})

    def _is_one_host(self, hosts: set[str]) -> bool:
        """GPUs that have neither P2P nor shared memory count as nodes of their own."""
        if self._is_deduplicated:
            return False
        if self._numbers["nodes"] == {1}:
            return True
        # Two hosts may have one name, but then their GPUs' addresses repeat.
        is_whole = [len(set(gpus.values())) == size for (_, size), gpus in self._gpus.items()]
        return len(hosts) == 1 and bool(is_whole) and all(is_whole)

    def _variable(self, name: str, value: str) -> None:
        value = re.sub(r"^(-?\d+)\.$", r"\1", value.strip())
        self._variables[name, mask_setting(name, value)[:_LONGEST_TEXT]] = None

    def _connection(self, channel: str, source: str, target: str, how: str) -> None:
        if found := _TRANSPORT.match(how):
            name = found[0].rstrip("/").replace("direct shared memory", "SHM")
            name += "/GDRDMA" if name.startswith("NET") and "/GDRDMA" in how else ""
            self.connections_read += 1
            self._pairs[name].add((int(source), int(target)))
            self._channels[name].add(int(channel[:9]))

    def _choice(self, collective: str | None, size: str, algorithm: str, protocol: str) -> None:
        key = collective, _named(algorithm, _ALGORITHMS), _named(protocol, _PROTOCOLS)
        self._count(key, int(size))

    def _symmetric_kernel(self, collective: str, size: str, kernel: str, works: str | None) -> None:
        self._count((collective, SYMMETRIC, kernel[:_LONGEST_TEXT]), int(size), int(works or 1))

    def _count(self, key: tuple[str | None, str, str], size: int, calls: int = 1) -> None:
        choice = self._choices.setdefault(key, Choice(*key))
        choice.calls += calls
        if calls == 1:  # The size of several is their sum.
            choice.min_bytes = size if choice.min_bytes is None else min(choice.min_bytes, size)
            choice.max_bytes = max(choice.max_bytes or 0, size)

    def result(self) -> NcclLog:
        # Another program's unfinished line may be stuck to the front of a name.
        hosts = {
            name
            for names in self._hosts.values()
            for name in names
            if not any(name != other and name.endswith(other) for other in names)
        }
        return NcclLog(
            versions=sorted(self._texts["versions"]),
            hosts=sorted(hosts),
            is_one_host=self._is_one_host(hosts),
            is_deduplicated=self._is_deduplicated,
            ranks=sorted(self._numbers["ranks"]),
            nodes=sorted(self._numbers["nodes"]),
            channels=sorted(self._numbers["channels"]),
            paths=sorted(self._texts["paths"]),
            transports=[
                Transport(name[:3], name, sorted(pairs), len(self._channels[name]))
                for name, pairs in sorted(self._pairs.items())
            ],
            choices=sorted(
                self._choices.values(), key=lambda c: (c.collective or "", c.min_bytes or 0)
            ),
            variables=sorted(self._variables),
            warnings=list(self._warnings),
            unfinished_ranks=self._unfinished_ranks(),
            custom_allreduce_off=sorted(self._texts["custom"]),
        )


def read_choices(text: str) -> list[Choice]:
    reader = NcclLogReader()
    reader.feed(text)
    return reader.result().choices


def _is_prose(before: str, text: str) -> bool:
    is_amid_words = _ENDS_IN_A_WORD.search(before) and _GOES_ON_AS_PROSE.match(text)
    return bool(is_amid_words or _ENDS_A_QUOTATION.match(text))


@lru_cache
def _named(word: str, names: tuple[str, ...]) -> str:
    spellings = {name.upper(): name for name in names} | {str(i): n for i, n in enumerate(names)}
    return spellings.get(word.upper().replace("_", ""), word[:_LONGEST_TEXT])
