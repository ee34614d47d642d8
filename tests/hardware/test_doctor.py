"""`doctor` on synthetic hosts, through the real pynvml."""

import json

import pytest

from gpuprobe.hardware.doctor import diagnosis
from gpuprobe.hardware.doctor.result import Recorder
from gpuprobe.hardware.topology.visible import visible_gpus
from gpuprobe.model.topology import InstalledGpu
from tests.support.commands import invoke
from tests.support.common import column, run, unwrapped
from tests.support.doctor_output import Seen
from tests.support.hosts import (
    ACS_ON,
    ACS_VALIDATES_ONLY,
    CHIPSET_NOT_SUPPORTED,
    IDLE,
    NOT_SUPPORTED,
    Card,
    Host,
    switches,
    two_sockets,
    uuid,
    with_card,
)


@pytest.fixture
def doctor(enter, monkeypatch):
    """The recorder is taken to work: test_doctor_recorder.py tries it."""
    monkeypatch.setattr(diagnosis, "check_recorder", lambda _: (Recorder("python", True), []))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def doctor(host, *options, **variables):
        enter(host, **variables)
        with monkeypatch.context() as patch:
            text = invoke("doctor", *options) if options else None
            if text is None:  # One survey serves both formats.
                surveyed = diagnosis.survey(60)
                patch.setattr(diagnosis, "survey", lambda _: surveyed)
                text = invoke("doctor")
            seen = Seen(json.loads(invoke("doctor", *options, "--format", "json").stdout))
        assert max(map(len, text.stdout.splitlines())) <= 100
        seen.text, seen.exit_code = unwrapped(text.stdout), text.exit_code
        for advice in filter(None, column(seen["findings"], "advice")):
            assert "LL128" not in advice
        for finding in seen["findings"]:
            assert finding["weakens_isolation"] == (
                "weakens isolation" in (finding["advice"] or "")
            )
        return seen

    return doctor


def test_two_sockets_with_idle_links_have_no_fault(doctor):
    seen = doctor(two_sockets(IDLE, acs=ACS_ON))
    assert (seen.exit_code, seen["verdict"], seen.ids("warning")) == (0, "fine", [])
    assert seen.of_gpus("numa_node") == [0] * 4 + [1] * 4
    assert seen.of_gpus("link") == [{"generation": 1, "width": 16}] * 8
    assert [seen.of_pairs("path")[0, other] for other in (1, 2, 4)] == ["PHB", "NODE", "SYS"]
    assert "An idle link slows down to save power, which is normal" in seen.text
    assert "within GPUs 0-3 or GPUs 4-7" in seen.finding("across-sockets")["advice"]
    assert "all 28 pairs" in seen.finding("through-host-memory")["message"]
    assert "`gpuprobe allreduce --sweep`" in seen.text
    assert seen.custom("vllm") == seen.custom("sglang") == {2: True, 4: False, 8: False}
    assert seen.finding("acs")["severity"] == "info"


def test_switches_keep_p2p_within_them(doctor):
    seen = doctor(switches(acs=ACS_VALIDATES_ONLY, iommu="identity"))
    assert (seen.exit_code, seen["acs"], seen.of_gpus("iommu")[0]) == (0, "off", "passthrough")
    assert [seen.of_pairs("path")[0, other] for other in (3, 4)] == ["PIX", "SYS"]
    assert len(seen.of_gpus("bridges")[0]) == 3
    assert "16 of 28 pairs" in seen.finding("through-host-memory")["message"]


@pytest.mark.parametrize(
    ("card", "changes", "name", "words"),
    [
        (None, {"width": 8}, "narrow-link", "x8, but the card supports x16. Try: Reseat"),
        (IDLE, {"width": 8}, "narrow-link", "x8, but the card supports x16. Try: Reseat"),
        (None, {"width": 8, "slot": (5, 8)}, "narrow-link", "The slot has no more lanes"),
        (
            None,
            {"generation": 3},
            "slow-link",
            "Gen3 under load, but the card and slot support Gen5",
        ),
        (
            IDLE,
            {"slot": (3, 16)},
            "slow-slot",
            "allows Gen3, but other GPUs of this model have Gen5",
        ),
    ],
)
def test_one_bad_link_is_named(doctor, card, changes, name, words):
    seen = doctor(with_card(two_sockets(card), 5, **changes))
    assert (seen.exit_code, seen.ids("warning"), seen.finding(name)["gpus"]) == (1, [name], [5])
    assert words in seen.text


def test_lanes_that_only_an_idle_card_lacks_are_no_fault(doctor):
    seen = doctor(with_card(two_sockets(), 5, width=8, **IDLE))
    assert (seen.exit_code, seen.finding("idle-width")["gpus"]) == (0, [5])


def test_a_narrow_uplink_is_found_above_idle_cards(doctor):
    seen = doctor(switches(IDLE, uplink=(4, 8)))
    assert [f["gpus"] for f in seen["findings"] if f["severity"] == "warning"] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    assert "below bridge 0000:80:01.0 is Gen4 x8, against Gen5 x16" in seen.text


def test_acs_and_a_translating_iommu_are_faults_whose_cure_weakens_isolation(doctor):
    seen = doctor(switches(acs=ACS_ON, iommu="DMA-FQ"))
    assert (seen.exit_code, seen["acs"], seen.ids("warning")) == (1, "on", ["acs", "iommu"])
    assert seen.finding("acs")["weakens_isolation"] and seen.finding("iommu")["weakens_isolation"]
    assert "8 switch ports" in seen.text and "12 of 28 pairs" in seen.text


def test_without_root_acs_is_unknown(doctor):
    seen = doctor(switches(acs=ACS_ON, is_root=False))
    assert seen["acs"] is None and "acs" not in seen.ids()
    assert "ACS could not be checked" in seen["message"] and "ACS not known" in seen.text


def test_a_guest_is_not_told_to_change_what_its_host_owns(doctor):
    seen = doctor(switches(acs=ACS_ON, iommu="DMA", uplink=(1, 1), is_guest=True))
    assert (seen.exit_code, seen["acs"]) == (0, None)
    assert "This is a virtual machine" in seen.text


def test_nvlink_makes_pcie_faults_harmless(doctor):
    host = with_card(switches(nvlink="switch", acs=ACS_ON, iommu="DMA"), 2, width=8)
    seen = doctor(host, NCCL_PROTO="LL128")
    assert (seen.exit_code, seen.ids()) == (0, ["narrow-link"])
    assert set(seen.of_pairs("nvlinks").values()) == {18}
    assert seen.custom("vllm") == seen.custom("sglang") == {2: True, 4: True, 8: True}


def test_nvlink_that_the_driver_will_not_use_is_a_fault(doctor):
    seen = doctor(switches(nvlink="switch", p2p=NOT_SUPPORTED))
    assert (seen.exit_code, seen.ids("warning")) == (1, ["no-p2p"])
    assert "fabric manager" in seen.text and seen.custom("vllm")[8] is False


def test_nvlink_bridges_serve_only_their_pairs(doctor):
    seen = doctor(two_sockets(nvlink="bridges"))
    assert [seen.of_pairs("nvlinks")[pair] for pair in ((0, 1), (1, 2), (6, 7))] == [4, 0, 4]
    assert seen.custom("vllm") == {2: True, 4: False, 8: False}
    assert "NVLink between 4 of 28 pairs" in seen["message"]


def test_the_engines_differ_on_odd_sizes_and_on_uuids(doctor, monkeypatch):
    seen = doctor(switches(nvlink="switch"), CUDA_VISIBLE_DEVICES="0,1,2")
    assert (seen.custom("vllm")[3], seen.custom("sglang")[3]) == (False, True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{uuid(6)},{uuid(1)[:7]}")
    seen = Seen(json.loads(invoke("doctor", "--format", "json").stdout))
    assert seen.of_gpus("index") == [6, 1]
    assert (seen.custom("vllm"), seen.custom("sglang")) == ({2: True}, {2: False})


def test_two_gpus_with_no_p2p(doctor):
    seen = doctor(Host([Card(), Card()], p2p=CHIPSET_NOT_SUPPORTED, iommu="DMA"))
    assert (seen.exit_code, seen.ids(), seen.of_pairs("p2p")) == (0, ["no-p2p"], {(0, 1): "CNS"})
    assert (seen.custom("vllm"), seen.custom("sglang")) == ({2: False}, {2: None})


def test_a_hidden_gpus_fault_is_left_out(doctor):
    seen = doctor(with_card(two_sockets(), 5, width=8), CUDA_VISIBLE_DEVICES="3")
    assert (seen.exit_code, seen.of_gpus("index"), seen["findings"]) == (0, [3], [])
    assert "There is one GPU" in seen["message"]


def test_a_mig_instance_leads_to_its_gpu(doctor):
    seen = doctor(with_card(two_sockets(), 2, mig=True), CUDA_VISIBLE_DEVICES="MIG-2bb")
    assert (seen.of_gpus("index"), seen.ids()) == ([2], ["mig"])


def test_hiding_every_gpu_cannot_be_judged(doctor):
    seen = doctor(two_sockets(), CUDA_VISIBLE_DEVICES="")
    assert (seen.exit_code, seen["message"]) == (3, "CUDA_VISIBLE_DEVICES hides every GPU, of 8.")


@pytest.mark.parametrize(
    ("setting", "expected", "bad_entry"),
    [
        (None, [1, 2, 0], None),
        ("2, 0,", [0, 1], None),
        ("0,2,-1,1", [1, 0], "-1"),
        ("0,,1", [1], ""),
        ("1,3", [2], "3"),
        ("0,0", [], "0"),
        ("GPU-a2,GPU-A0c0", [2, 0], None),
        ("GPU-a1,GPU-a", [1], "GPU-a"),
        ("GPU-a1,0", [1], "0"),
        (f"MIG-{uuid(2)}/1/0", [2], None),
        ("all", [], "all"),
    ],
)
def test_visible_devices_follow_cudas_rules(setting, expected, bad_entry):
    gpus = [
        InstalledGpu(i, "Synthetic", uuid(i), f"0000:{bus}:00.0")
        for i, bus in enumerate((30, 10, 20))
    ]
    visible = visible_gpus(gpus, {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting})
    assert (visible.gpus, visible.bad_entry) == (expected, bad_entry)


def test_indexes_of_unlike_gpus_are_trusted_only_in_bus_order():
    gpus = [
        InstalledGpu(0, "Synthetic slow", address="1"),
        InstalledGpu(1, "Synthetic fast", address="2"),
    ]
    chosen = {"CUDA_VISIBLE_DEVICES": "0"}
    assert visible_gpus(gpus, chosen).gpus is None
    assert visible_gpus(gpus, chosen | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).gpus == [0]


@pytest.mark.parametrize("slot", [(5, 16), (5, 8)])
def test_nvml_alone_tells_the_links_in_a_container(doctor, slot):
    seen = doctor(with_card(switches(has_sysfs=False), 5, width=8, slot=slot))
    assert (seen.ids("warning"), seen["acs"]) == (["narrow-link"], None)
    assert seen.of_gpus("iommu") == seen.of_gpus("numa_node") == [None] * 8
    assert "is hidden or empty" in seen.text and "IOMMU not known" in seen.text


def test_sysfs_stands_in_for_calls_that_are_not_supported(doctor):
    calls = ("TopologyCommonAncestor", "P2PStatus", "CurrPcieLinkWidth", "MaxPcieLinkWidth")
    seen = doctor(with_card(two_sockets(unsupported=calls), 5, width=8))
    assert seen.finding("narrow-link")["gpus"] == [5]
    assert [seen.of_pairs("path")[0, other] for other in (1, 2, 4)] == ["PHB", "NODE", "SYS"]
    assert set(seen.of_pairs("p2p").values()) == set(seen.custom("vllm").values()) == {None}


def test_a_gpu_that_nvml_has_lost_is_a_fault(doctor):
    seen = doctor(two_sockets(answers={"Handle 3": "lost"}))
    assert (seen.exit_code, seen.finding("lost-gpu")["gpus"]) == (1, [3])
    assert seen.of_gpus("index") == list(range(8))


def test_gpus_of_other_jobs_are_neither_faults_nor_counted(doctor):
    host = two_sockets(answers={"Handle 0": "denied"}, unsupported=("TopologyCommonAncestor",))
    seen = doctor(host, CUDA_VISIBLE_DEVICES="0,6")
    assert (seen.exit_code, seen.of_pairs("path")) == (0, {(1, 7): "SYS"})


def test_sysfs_may_be_named_from_the_current_folder(doctor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = doctor(switches(iommu="unmanaged"), GPUPROBE_SYSFS="host/sys")
    assert seen["acs"] == "off" and "does not say whether the IOMMU translates" in seen.text


@pytest.mark.parametrize(
    ("answers", "options", "words"),
    [
        ({"P2PStatus 1 2 0": "hang"}, ("--timeout", 2), "no answer within 2 s"),
        ({"Name 4": "crash"}, (), "signal 9 ended its reader"),
        ({"Init": 9}, (), "Driver Not Loaded"),
        ({f"Handle {index}": "denied" for index in range(8)}, (), "Insufficient Permissions"),
    ],
)
@pytest.mark.slow
def test_when_nvml_fails_sysfs_is_still_told(doctor, answers, options, words):
    seen = doctor(switches(answers=answers), *options)
    assert seen.exit_code == 3 and words in seen["message"]
    assert all(f"{name} not known" in seen.text for name in ("Driver", "Framework", "CUPTI"))
    if not options:  # A loaded machine may not get that far in two seconds.
        assert seen.of_pairs("path")[0, 1] == "PIX" and "8 NVIDIA GPUs" in seen["message"]


@pytest.mark.parametrize(
    ("variables", "faults"),
    [
        ({"NCCL_PROTO": "ll128"}, ["ll128-forced"]),
        ({"NCCL_PROTO": "^LL"}, ["ll128-forced"]),
        ({"NCCL_PROTO": "LL,Simple;allreduce:^LL128"}, []),
        ({"NCCL_P2P_LEVEL": "sys"}, ["ignored-variable"]),
    ],
)
def test_harmful_variables(doctor, variables, faults):
    assert doctor(switches(), **variables).ids("warning") == faults


def test_variables_come_from_nccls_files_too(doctor, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_ALGO=Tree\n#NCCL_X=1\nNCCL_P2P_LEVEL=SYS\n")
    seen = doctor(two_sockets(), NCCL_ALGO="Ring\x1b[2J", NCCL_TOKEN="synthetic-secret")
    assert [tuple(variable.values()) for variable in seen["variables"]] == [
        ("NCCL_ALGO", "Ring\x1b[2J", "environment"),
        ("NCCL_P2P_LEVEL", "SYS", str(tmp_path / ".nccl.conf")),
        ("NCCL_TOKEN", "***", "environment"),
    ]
    assert "through-host-memory" not in seen.ids() and "\x1b" not in seen.text


def test_no_gpu_is_said_calmly(enter):
    enter(Host([]), STANDIN_NO_DRIVER="1")
    result = run("doctor")
    assert result.returncode == 3
    assert result.stdout.startswith("CANNOT TELL: No NVIDIA GPU was found")
    assert "Faults" not in result.stdout and "Traceback" not in result.stderr
