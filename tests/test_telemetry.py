"""Devices' gauges, from stand-ins of NVML and DCMI, and from a tree like amdgpu's in /sys."""

import faults
import pytest
import stand_ins
from faults import Trial
from harness import SYSTRACE, TESTS, events, output_of, report, select, wait_for
from machines import Host

NVIDIA = pytest.param("nvidia", marks=pytest.mark.slow)
GAUGES = {
    "utilisation": (97, "%"),
    "memory used": (3 << 30, "bytes"),
    "process memory": (2 << 30, "bytes"),
    "power": (350.5, "W"),
    "temperature": (60, "°C"),
    "clock": (1800, "MHz"),
    "memory clock": (1600, "MHz"),
    "errors": (2, "count"),
    "throttled": (0, "flag"),
}


def seen(daemon, **fields):
    return wait_for(lambda: select(events(daemon.output), **fields), f"an event with {fields}")


@pytest.mark.parametrize("vendor", ["amd", "ascend", "ascend_950", NVIDIA])
def test_a_rank_gets_the_gauges_of_its_own_device(rig, runtimes, puppet, vendor):
    state, vendor = vendor, vendor.removesuffix("_950")
    host = Host(rig.folder / "root", vendor, runtimes)
    host.write(state, 1)
    host.use(1, puppet)
    daemon = rig.trace(puppet, host.flag, **host.options)
    seen(daemon, name="device 1 throttled")
    incident = host.fall_ill(puppet)
    (throttled, *_) = seen(daemon, name="device 1 throttled", value=1)
    seen(daemon, name=incident)
    daemon.stop()

    recorded = events(daemon.output)
    for name, expected in GAUGES.items():
        first = select(recorded, name=f"device 1 {name}", rank=3)[0]
        assert (pytest.approx(first["value"]), first["unit"]) == expected
    assert not select(recorded, name="device 0 power")
    assert ("inferred" in throttled["args"]["reasons"]) == (vendor == "ascend")

    (device,) = report(daemon.output)["ranks"][0]["devices"]
    facts = [device[it] for it in ("device", "model", "bus_id", "memory_bytes", "driver")]
    assert facts == [1, "Stand-in <b>\x1b", "0000:1b:00.0", 64 << 30, "1.2.3"]
    assert device["incidents"] == {incident: 1} and device["gauges"]["throttled"]["max"] == 1
    page = rig.folder / "page.html"
    text = output_of(SYSTRACE, "report", daemon.output, "--html", page)
    assert "0000:1b:00.0" in text and "\x1b" not in text
    assert "Stand-in &lt;b&gt;" in page.read_text()


@pytest.mark.parametrize("trouble", ["crash", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_library_that_fails_costs_only_a_gap(rig, runtimes, puppet, trouble):
    host = Host(rig.folder / "root", "ascend", runtimes)
    host.write(trouble, 1)
    daemon = rig.trace(puppet, host.flag, **host.options)
    daemon.repeat_until_seen(lambda: puppet.ask("range meanwhile"), name="meanwhile")
    # No process is known to use one, so both are recorded.
    assert seen(daemon, name="device 0 power") and seen(daemon, name="device 1 power")

    host.write("hang", 1)
    wait_for(lambda: not (host.root / "hang").exists(), "the library to hang")
    daemon.stop()
    cause = "crashed" if trouble == "crash" else "did not answer"
    (sentence,) = [it for it in report(daemon.output)["unseen"] if "Ascend telemetry" in it]
    assert "there is a gap" in sentence and cause in sentence


@pytest.mark.slow
def test_nvidias_own_stub_has_every_function_and_its_refusal_is_reported(rig, puppet):
    stub = stand_ins.CONDA / "lib/stubs/libnvidia-ml.so"
    source = (TESTS.parent / "systrace-daemon/src/collectors/telemetry/nvml.rs").read_text()
    words = source.replace("(", " ").split()
    wanted = {word for word in words if word.startswith("nvml") and word.isidentifier()}
    assert len(wanted) > 10 and wanted <= set(output_of("nm", "--dynamic", stub).split())

    (rig.folder / "libnvidia-ml.so.1").symlink_to(stub)
    daemon = rig.trace(puppet, env={"LD_LIBRARY_PATH": str(rig.folder)})
    unseen = lambda: " ".join(report(daemon.output)["unseen"])  # noqa: E731
    wait_for(lambda: "its driver is not loaded" in unseen(), "the refusal")


@pytest.mark.parametrize("fault", ["device", "kernels"])
def test_throttling_is_evidence_against_a_slow_device(rig, runtimes, fault):
    host = Host(rig.folder / "root", "ascend", runtimes)

    def prepare(jobs):
        for device, job in enumerate(jobs):
            host.use(device, job)
        host.write("hot1", 1)

    trial, options = Trial(fault, onset=10, steps=70), host.options | {"prepare": prepare}
    truth = faults.record_on_stand_ins(rig, runtimes, trial, host.flag, vendor="ascend", **options)
    first = report(truth.recording)["findings"][0]
    assert (first["cause"], first["ranks"]) == ("device", [1])
    evidence = " ".join(first["evidence"])
    assert "device 1 was throttled in 100%" in evidence and "900 MHz" in evidence
