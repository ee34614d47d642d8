"""Looks into what `doctor` prints."""

from tests.support import column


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
