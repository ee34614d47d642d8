"""Looks into what `doctor` prints."""

import json

from tests.support.commands import invoke
from tests.support.common import column, unwrapped


class Seen(dict):
    """The JSON document, with the text and the exit code."""

    def ids(self, severity=None):
        return [f["id"] for f in self["findings"] if severity in (None, f["severity"])]

    def finding(self, name):
        (found,) = (finding for finding in self["findings"] if finding["id"] == name)
        return found

    def of_gpus(self, name):
        return column(self["topology"]["gpus"], name)

    def of_pairs(self, name):
        return {tuple(pair["gpus"]): pair[name] for pair in self["topology"]["pairs"]}

    def custom(self, engine):
        return {len(group["gpus"]): group[engine]["on"] for group in self["custom_allreduce"]}


def diagnose_saved(folder, *contents):
    paths = [folder / f"saved-{place}" for place in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    seen = Seen(json.loads(invoke("doctor", *paths, "--format", "json").stdout))
    text = invoke("doctor", *paths)
    assert max(map(len, text.stdout.splitlines())) <= 100
    seen.text, seen.exit_code = unwrapped(text.stdout), text.exit_code
    return seen
