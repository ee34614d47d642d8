"""One message of a log, with who logged it and when."""

from dataclasses import dataclass

Speaker = tuple[int | None, str | None]  # pid and host


@dataclass
class Record:
    text: str = ""  # with the engine's own prefixes, and no others
    message: str = ""
    header: str | None = None  # an engine's name, or uvicorn: the last one before the message
    level: str | None = None
    source: str | None = None
    stamp: str | None = None
    stamped_by: str | None = None  # the engine whose header has that stamp
    process: str | None = None  # vLLM's name for it, or SGLang's label such as "DP0 TP1"
    pid: int | None = None
    host: str | None = None  # under Ray, of a process on another node
    is_echo: bool = False
    is_rejoined: bool = False  # its beginning was given before, as a record of its own

    @property
    def head(self) -> str:
        return self.text.removesuffix(self.message)

    @property
    def headers(self) -> tuple[str | None, ...]:
        """Of the loggers whose message it may be."""
        is_stamped = self.header == "uvicorn" and self.stamp
        return ("uvicorn", self.stamped_by) if is_stamped else (self.header,)

    @property
    def speaker(self) -> Speaker:
        """SGLang's label is no part of it, since only the first line of a message has that."""
        return self.pid, self.host
