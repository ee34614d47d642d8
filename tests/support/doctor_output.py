"""Saved output to give to `doctor`, and a look into what it prints."""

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


MATRIX = (
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tNV4\tSYS\tSYS\tNODE\tNODE\t0-15,32-47\t0\t\tN/A\n"
    "GPU1\tNV4\t X \tSYS\tSYS\tNODE\tPIX\t0-15,32-47\t0\t\tN/A\n"
    "GPU2\tSYS\tSYS\t X \tPXB\tSYS\tSYS\t16-31,48-63\t1\t\tN/A\n"
    "GPU3\tSYS\tSYS\tPXB\t X \tSYS\tSYS\t16-31,48-63\t1\t\tN/A\n"
    "NIC0\tNODE\tNODE\tSYS\tSYS\t X \tNODE\t\t\t\t\n"
    "NIC1\tNODE\tPIX\tSYS\tSYS\tNODE\t X \t\t\t\t\n"
    "\nLegend:\n\n  X    = Self\n\nNIC Legend:\n\n  NIC0: mlx5_0\n  NIC1: mlx5_1\n"
)
P2P = " \tGPU0\tGPU1\t\n GPU0\tX\t{0}\t\n GPU1\t{0}\tX\t\n"
HEAD = "node-1:70:71 [0] NCCL INFO "
INIT = "ncclCommInitRank comm 0x1 rank 0 nranks 4 cudaDev 0 nvmlDev 0 busId 1000 commId 0x2 - Init "
LOG = "NCCL version 2.21.5+cuda12.4\n" + "".join(
    f"{HEAD}{line}\n"
    for line in (
        f"{INIT}START",
        "NCCL_P2P_LEVEL set by environment to PXB",
        "NCCL_CUMEM_ENABLE set by environment to 0.",
        "Pattern 4, crossNic 0, nChannels 2, bw 12.000000/12.000000, type PHB/PIX, sameChannels 1",
        "comm 0x1 rank 0 nRanks 4 nNodes 1 localRanks 4 localRank 0 MNNVL 0",
        "Channel 00/02 :    0   1   2   3",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/IPC",
        "Channel 01/0 : 0[0] -> 1[1] via P2P/IPC",
        "Channel 00 : 0[0] -> 3[3] via SHM/direct/direct",
        f"{INIT}COMPLETE",
        "12288 Bytes -> Algo 1 proto 0 time 20.6",
        "AllReduce: 4096 Bytes -> Algo TREE proto SIMPLE channel{Lo..Hi}={0..1}",
    )
)

# In the formats of NCCL 2.27 to 2.30.
NEWER_CHOICES = "".join(
    f"{HEAD}{line}\n"
    for line in (
        "AllReduce [Symmetric]: 8192 Bytes -> Kernel AllReduce_AGxLL_R nchannels 1 nthreads 512",
        "AllReduce [Symmetric]: 64 Bytes -> Kernel AllReduce_AGxLL_R nchannels 1 nthreads 512 "
        "nWorks 1",
        "AllReduce [Symmetric]: 99999 Bytes -> Kernel AllReduce_AGxLL_R nchannels 2 nthreads 512 "
        "nWorks 3",
        "ReduceScatter [Symmetric]: 512 Bytes -> Kernel ReduceScatter_LL nchannels 1 nthreads 512 "
        "nWorks 2",
        "AllGather [Copy Engine]: 4194304 Bytes -> cudaMemcpy; CE synchronization with NVLS",
        "AlltoAll [Copy Engine]: 1024 Bytes -> cudaMemcpy",
        "AllGather [Hierarchical CE]: 8388608 Bytes -> RMA proxy + CE",
    )
)


def each_line(form):
    return lambda text: "".join(form(line) + "\n" for line in text.splitlines())
