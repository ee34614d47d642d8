"""`doctor` on what was saved on another host. All but the real log is synthetic."""

import json
import re
from functools import partial

import pytest

from gpuprobe.util.errors import GpuprobeError
from tests.support.common import column, real_trace, run
from tests.support.doctor_output import (
    HEAD,
    INIT,
    LOG,
    MATRIX,
    NEWER_CHOICES,
    P2P,
    diagnose_saved,
    each_line,
)
from tests.support.hosts import two_sockets

OLD_MATRIX = (
    "\tGPU0\tGPU1\tmlx4_0\tCPU Affinity\nGPU0\t X \tSOC\tPHB\t0-5\nGPU1\tSOC\t X \tSOC\t6-11\n"
)
WARN = "node-1:70:71 [0] transport/net_ib.cc:1 NCCL WARN "
UNOPENED = "".join(f"{WARN}NET/IB : Unable to open device mlx5_{i}\n" for i in range(30))


@pytest.fixture
def doctor(tmp_path):
    return partial(diagnose_saved, tmp_path)


WRAPPINGS = {
    "plain": str,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "docker": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stdout"})),
    "ray": each_line(lambda line: f"\x1b[36m(RayWorkerWrapper pid=70)\x1b[0m {line}"),
    "in-a-log": lambda text: f"INFO 01-01 00:00:00 [x.py:1] GPU0 GPU1 are free\n{text}done\n",
}
PASTINGS = {
    "spaces": str.expandtabs,
    "one-space": lambda text: re.sub("[ \t]+", " ", text),
    "no-escape-byte": lambda text: text.replace("\x1b", ""),
    "lost-gap": lambda text: text.replace("NODE\tNODE", "NODENODE"),
    "markdown": each_line(lambda line: "| " + line.replace("\t", " | ") + " |"),
    "twice": lambda text: text * 2,
}


@pytest.mark.parametrize("form", [*WRAPPINGS, *PASTINGS])
def test_a_matrix_in_any_form(doctor, form):
    seen = doctor((WRAPPINGS | PASTINGS)[form](MATRIX))
    assert list(seen.of_pairs("path").values()) == [None, "SYS", "SYS", "SYS", "SYS", "PXB"]
    assert list(seen.of_pairs("nvlinks").values()) == [4, 0, 0, 0, 0, 0]
    assert seen.of_gpus("numa_node") == [0, 0, 1, 1]
    assert seen.of_gpus("cpus")[3] == "16-31,48-63"
    assert seen.of_gpus("nics")[1] == {"NIC0": "NODE", "NIC1": "PIX"}
    assert (seen.exit_code, seen.custom("vllm")) == (3, {2: True, 4: False})


def test_the_old_layout_and_p2p(doctor):
    seen = doctor(OLD_MATRIX)
    assert (seen.of_pairs("path"), seen.of_pairs("p2p")) == ({(0, 1): "SYS"}, {(0, 1): None})
    assert (seen.of_gpus("cpus"), seen.of_gpus("numa_node")) == (["0-5", "6-11"], [None, None])
    assert doctor(OLD_MATRIX, P2P.format("CNS")).custom("vllm") == {2: False}
    both = (
        f"$ nvidia-smi topo -p2p n\n{P2P.format('NS')}$ nvidia-smi topo -p2p r\n{P2P.format('OK')}"
    )
    assert doctor(OLD_MATRIX, both).custom("vllm") == {2: True}
    assert doctor(OLD_MATRIX, P2P.format("NS"), P2P.format("OK")).custom("vllm") == {2: None}
    assert doctor(P2P.format("OK")).exit_code == 3


def test_a_matrix_that_is_cut_off_says_so(doctor):
    seen = doctor(MATRIX.partition("GPU2\tSYS")[0])
    assert (seen.exit_code, seen.of_pairs("path")[2, 3]) == (3, None)
    assert "no row for GPU2, GPU3" in seen.text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no GPU matrix and no NCCL output"),
        ("Set NCCL INFO logging, then look at GPU0", "no GPU matrix and no NCCL output"),
        (MATRIX + OLD_MATRIX, "matrices that differ"),
        (MATRIX.replace("GPU2\tSYS\t", "GPU2\t"), "the row of GPU2 does not fit"),
        (MATRIX.replace("GPU2\tSYS\t", "GPU2\tPHB\t"), "GPU0 and GPU2 disagree"),
    ],
)
def test_what_cannot_be_read_is_refused(doctor, content, words):
    with pytest.raises(GpuprobeError, match=words):
        doctor(content)


def test_the_real_log(doctor):
    seen = doctor(real_trace("logs/nccl-info.log").read_bytes())
    transport = {"kind": "P2P", "name": "P2P/direct pointer/read", "pairs": [[0, 1], [1, 0]]}
    choice = {"collective": "AllReduce", "algorithm": "Ring", "protocol": "Simple", "calls": 495}
    assert seen["nccl_log"] == {
        **{"versions": ["2.27.7+cuda13.0"], "hosts": ["mew0"], "ranks": [2], "nodes": [1]},
        **{"is_one_host": True, "is_deduplicated": False},
        **{"channels": [24], "paths": ["NVL"], "transports": [transport | {"channels": 24}]},
        "choices": [choice | {"min_bytes": 8 << 20, "max_bytes": 8 << 30}],
        "variables": [["NCCL_TOPO_DUMP_FILE", "nccl_topo_dump.xml"]],
        **{"warnings": [], "unfinished_ranks": [], "custom_allreduce_off": []},
    }
    assert (seen.exit_code, seen["findings"]) == (0, [])


@pytest.mark.parametrize("form", [*WRAPPINGS, "run-together"])
def test_a_log_in_any_form(doctor, form):
    seen = doctor(WRAPPINGS.get(form, lambda text: text.replace("\n", " "))(LOG))
    log = seen["nccl_log"]
    assert [tuple(transport.values()) for transport in log["transports"]] == [
        ("P2P", "P2P/IPC", [[0, 1]], 2),
        ("SHM", "SHM/direct/direct", [[0, 3]], 1),
    ]
    assert (log["hosts"], log["ranks"], log["channels"]) == (["node-1"], [4], [2])
    assert log["variables"] == [["NCCL_CUMEM_ENABLE", "0"], ["NCCL_P2P_LEVEL", "PXB"]]
    assert "LL, Ring: collectives of 12,288 bytes" in seen.text
    assert "Simple, Tree: AllReduce of 4,096 bytes" in seen.text
    assert seen.ids() == ["through-host-memory", "custom-allreduce-off"]


@pytest.mark.parametrize("form", [*WRAPPINGS, "run-together"])
def test_symmetric_kernels_and_copy_engines(doctor, form):
    seen = doctor(WRAPPINGS.get(form, lambda text: text.replace("\n", " "))(NEWER_CHOICES))
    assert [tuple(choice.values()) for choice in seen["nccl_log"]["choices"]] == [
        ("AllGather", "Copy Engine", "cudaMemcpy; CE synchronization with NVLS", *[4 << 20] * 2, 1),
        ("AllGather", "Hierarchical CE", "RMA proxy + CE", 8 << 20, 8 << 20, 1),
        ("AllReduce", "Symmetric", "AllReduce_AGxLL_R", 64, 8192, 5),
        ("AlltoAll", "Copy Engine", "cudaMemcpy", 1024, 1024, 1),
        ("ReduceScatter", "Symmetric", "ReduceScatter_LL", None, None, 2),
    ]
    assert "AllReduce_AGxLL_R, Symmetric: AllReduce of 64 to 8,192 bytes (5 calls)" in seen.text
    assert "ReduceScatter in groups (2 calls)" in seen.text
    assert "does not show the protocol" not in seen.text


def test_nccls_lines_among_a_real_servers(doctor):
    lines = real_trace("logs/vllm-0.15-tp8.log").read_bytes().splitlines(keepends=True)
    for place, line in enumerate(LOG.encode().splitlines(keepends=True)):
        lines.insert(place * 9, line)
    mixed, alone = doctor(b"".join(lines))["nccl_log"], doctor(LOG)["nccl_log"]
    assert mixed | {"custom_allreduce_off": []} == alone


@pytest.mark.parametrize(
    ("line", "exit_code", "name"),
    [
        (f"{HEAD}Channel 00/0 : 0[0] -> 2[2] [send] via NET/Socket/0", 1, "network-within-host"),
        (f"{HEAD}NCCL_PROTO set by environment to LL128", 1, "ll128-forced"),
        ("node-1:70:71 [0] misc/shm.cc:1 (open) NCCL WARN No room in /dev/shm", 1, "nccl-warning"),
        ("node-1:70:71 [0] misc/ib.cc:1 NCCL WARN Failed to open libibverbs.so[.1]", 0, None),
        (f"{HEAD}{INIT.replace('0x2', '0x3')}START", 3, "unfinished-init"),
        (f"{HEAD}{INIT.replace('rank 0', 'rank 1')}START", 0, None),
        (f"{HEAD}{INIT.replace('0x2', '0x3')}START [repeated 3x across cluster]", 0, None),
        (f"{HEAD}Channel 00/0 : 0[0] -> 2[2] [send] via NET/IB/0/GDRDMA", 0, None),
        (UNOPENED, 0, None),
        (f"{UNOPENED}{WARN}Cuda failure 'out of memory'", 1, "nccl-warning"),
    ],
)
def test_faults_in_a_log(doctor, line, exit_code, name):
    seen = doctor(f"{LOG}{line}\n")
    new = set(seen.ids()) - {"through-host-memory", "custom-allreduce-off"}
    assert (seen.exit_code, new) == (exit_code, {name} - {None})


@pytest.mark.parametrize(
    ("second", "name"),
    [
        (("node-1", 2000), "network-within-host"),
        (("node-2", 2000), "sockets"),
        (("node-1", 1000), "sockets"),  # Another host of the same name.
        (None, "sockets"),
    ],
)
def test_gpus_that_share_no_memory_are_nodes_to_nccl(doctor, second, name):
    seen = doctor(
        "".join(
            f"{host}:7{rank}:71 [0] NCCL INFO {line}\n"
            for rank, (host, bus) in enumerate(filter(None, [("node-1", 1000), second]))
            for line in (
                "NCCL_P2P_DISABLE set by environment to 1",
                "Pattern 4, crossNic 0, nChannels 1, bw 1.200000/1.200000, type LOC/PHB, same",
                f"comm 0x1 rank {rank} nRanks 2 nNodes 2 localRanks 1 localRank 0 MNNVL 0",
                f"Channel 00/0 : {rank}[0] -> {1 - rank}[1] [send] via NET/Socket/0",
                f"comm 0x1 rank {rank} nranks 2 cudaDev 0 busId {bus} commId 0x2 - Init COMPLETE",
            )
        )
    )
    assert seen.ids() == [name]


@pytest.mark.parametrize(
    "setting", ["DISABLE set by environment to 1", "LEVEL set by environment to LOC"]
)
def test_a_log_with_p2p_off_hides_nvlink(doctor, setting):
    log = LOG.replace("LEVEL set by environment to PXB", setting)
    assert doctor(log).ids() == ["through-host-memory"]
    linked = re.sub("SYS|PXB", "NV4", MATRIX)
    assert doctor(linked, log).ids("warning") == ["nvlink-unused"]


def test_a_log_that_ray_has_thinned_proves_no_single_host(doctor):
    sent = f"{HEAD}Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0 [repeated 7x across cluster]"
    seen = doctor(f"{LOG}{sent}\n")
    assert seen.exit_code == 0 and "sockets" in seen.ids() and "RAY_DEDUP_LOGS=0" in seen.text


def test_a_search_that_failed_shows_no_path(doctor):
    failed = (
        f"{HEAD}Pattern 3, crossNic 0, nChannels 0, bw 0.000000/0.000000, type NVL/PIX, same\n"
        f"{HEAD}Pattern 1, crossNic 0, nChannels 1, bw 0.100000/0.100000, type SYS/SYS, same\n"
    )
    assert doctor(LOG + failed)["nccl_log"]["paths"] == ["PHB"]


def test_sys_within_a_numa_node_crosses_none(doctor):
    crossing = doctor(re.sub("NV4|PXB", "SYS", MATRIX)).finding("across-sockets")
    assert "4 of 6 pairs" in crossing["message"]
    assert "within GPUs 0-1 or GPUs 2-3" in crossing["advice"]


def test_a_log_with_no_protocol_gets_none(doctor):
    seen = doctor(f"{HEAD}Ring 00 : 0[c1000] -> 1[c2000] via direct shared memory\n")
    assert column(seen["nccl_log"]["transports"], "kind") == ["SHM"]
    assert seen["nccl_log"]["choices"] == [] and "Protocol not logged" in seen.text
    assert doctor(f"{HEAD}cudaDriverVersion 13000\n").exit_code == 3


def test_nothing_of_this_host_is_mixed_in(enter):
    def printed():
        return run("doctor", "-", "--format", "json", input=MATRIX + LOG).stdout

    before = printed()
    enter(two_sockets(), CUDA_VISIBLE_DEVICES="0", NCCL_PROTO="LL128")
    assert printed() == before and len(json.loads(before)["topology"]["gpus"]) == 4
    assert run("doctor", "-", "--python", "python3", input=MATRIX).returncode == 2
