"""The NCCL settings that a sweep tries, beside those that the user already has."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from gpuprobe.hardware.allreduce.result import DEFAULT, Setting, Variables

ALREADY_SET = "already set"
# LL128 is never among them: forced over PCIe, it can corrupt data without a sign.
_CANDIDATES: tuple[dict[str, str], ...] = (
    {"NCCL_P2P_DISABLE": "1"},
    {"NCCL_P2P_LEVEL": "SYS"},
    {"NCCL_PROTO": "LL"},
    {"NCCL_PROTO": "Simple"},
    {"NCCL_P2P_LEVEL": "SYS", "NCCL_PROTO": "LL"},
    {"NCCL_MIN_NCHANNELS": "8"},
    {"NCCL_MAX_NCHANNELS": "2"},
)
# One of a family can overrule another, so a candidate replaces its whole family.
_FAMILIES = (
    ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"),
    ("NCCL_PROTO",),
    tuple(f"NCCL_{end}_{of}" for of in ("NCHANNELS", "NRINGS", "CTAS") for end in ("MIN", "MAX")),
)
SWEPT = tuple(name for family in _FAMILIES for name in family)


def spelled(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def list_settings(environment: Mapping[str, str], sweep: bool) -> list[Setting]:
    """The default, which is the run's or the user's environment as it is, comes first."""
    settings = [Setting(DEFAULT, {})]
    if not sweep:
        return settings
    own = {name: environment[name] for name in SWEPT if name in environment}
    for candidate in _CANDIDATES:
        rivals = [name for family in _FAMILIES if candidate.keys() & family for name in family]
        replaced = {name: own[name] for name in rivals if name in own}
        setting = Setting(spelled(candidate), {**dict.fromkeys(replaced), **candidate})
        # To the letter: NCCL ignores NCCL_P2P_LEVEL=sys.
        if replaced == candidate:
            setting.status, setting.note = "skipped", ALREADY_SET
        settings.append(setting)
    if own:
        settings.append(Setting("without your settings", dict.fromkeys(own)))
    return settings


def as_commands(variables: Variables) -> list[str]:
    return [
        f"unset {name}" if value is None else f"export {spelled({name: value})}"
        for name, value in variables.items()
    ]


def describe_own(environment: Mapping[str, str], sweep: bool) -> list[str]:
    """Caveats on what the user has set."""
    caveats = []
    if sweep and (own := {name: environment[name] for name in SWEPT if name in environment}):
        caveats.append(
            f"Already set, and so part of the default: `{spelled(own)}`. Each swept setting "
            "overrides the variables of its kind and keeps the rest."
        )
    if re.search(r"(^|[;:])[^^;:]*LL128", environment.get("NCCL_PROTO", ""), re.IGNORECASE):
        caveats.append("This NCCL_PROTO forces LL128, which can corrupt data over PCIe. Unset it.")
    personal = environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (personal, "/etc/nccl.conf"):
        try:
            names = re.findall(r"(?m)^NCCL_\w+(?==)", Path(path).read_text(errors="replace"))
        except OSError:
            continue
        if names:
            caveats.append(
                f"{path} sets {', '.join(names)}, unless the environment overrides that."
            )
    return caveats
