"""What an input lacks, so that the steps which it does hold prove too little."""

from typing import NamedTuple

from gpuprobe.analysis.caveats import lost_steps_text
from gpuprobe.analysis.dropouts import dropouts_text, find_dropouts
from gpuprobe.analysis.steps import Analysis
from gpuprobe.util.words import ranks_text


class Missing(NamedTuple):
    what: str  # it completes "the input lacks ..."
    preface: str  # it goes before what is said of the steps that are there


def find_missing(analysis: Analysis) -> Missing | None:
    if analysis.lacks_ranks and not analysis.ranks_were_chosen:
        why = analysis.why_ranks_are_absent
        ranks = "some ranks" if why else ranks_text(analysis.missing_ranks)
        lack = f"the input lacks {ranks}" + (f": {why}" if why else "")
        remedy = "Give every rank's file, or choose with --rank."
        return Missing(ranks, f"{lack}. {remedy} Of what is here,")
    if analysis.lacks_processes and not analysis.ranks_were_chosen:
        return Missing(
            "a process's recording", "a process's recording is missing. Of what is here,"
        )
    if cut_short := [rank.number for rank in analysis.ranks if rank.process.ends_early]:
        ranks = ranks_text(cut_short)
        return Missing(f"the end of {ranks}", f"the recording of {ranks} ends early. Until then,")
    if lost := lost_steps_text(analysis):
        return Missing(lost, f"nothing is known about {lost}. Of the others,")
    if stopped := [dropout.rank for dropout in find_dropouts(analysis)]:
        return Missing(
            f"steps of {ranks_text(stopped)}, which stopped while other ranks kept running",
            f"{dropouts_text(analysis)}. Of the steps that ran,",
        )
    return None
