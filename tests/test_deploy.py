"""The packages and `deploy/`, on real systemd, runc and Kubernetes."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
import virtual
import yaml
from harness import CACHE, SYSTRACE, TESTS, Daemon, free_port, get, output_of, report, run, wait_for

pytestmark = pytest.mark.slow
PARTS, DEPLOY = CACHE / "operations", TESTS.parent / "deploy"
MANIFESTS = DEPLOY / "kubernetes/systrace.yaml"
UNIT = """[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
ExecStart=/bin/sh /test.sh
StandardOutput=tty
TTYPath=/dev/ttyS0
"""
TEST = """timeout 300 sh -ex /systemd.sh
echo "status $? on $(uname -rm)"
journalctl --no-pager --unit systrace
echo BEGIN; tar -C /var/lib -cz systrace | busybox xxd -p; echo END
"""
# A unit's sandbox cannot be set up in the kernel's own first root.
INIT = """#!/bin/busybox sh
/bin/busybox mount -t tmpfs root /mnt
/bin/busybox mv /bin /etc /job /lib /lib64 /sbin /usr /var /*.sh /mnt
/mnt/bin/busybox mkdir /mnt/dev /mnt/proc /mnt/run /mnt/sys /mnt/tmp
exec /mnt/bin/busybox switch_root /mnt /lib/systemd/systemd --unit=test.service
"""


def package(pattern):
    (found,) = (PARTS / "dist").glob(pattern)
    return found


def debian_root(folder):
    without = shutil.ignore_patterns("doc", "locale", "gconv")
    return shutil.copytree(PARTS / "debian", folder, symlinks=True, ignore=without)


def test_the_package_runs_the_main_job_outside_the_checkout(rig, public_folder):
    output_of("dpkg-deb", "--extract", package("*.deb"), public_folder)
    files = {
        str(path.relative_to(public_folder)) for path in public_folder.rglob("*") if path.is_file()
    }
    assert files - {"etc/systrace/config.toml"} == {
        name for name in output_of("tar", "-tf", package("*.tar.gz")).split() if name[-1] != "/"
    }
    assert files >= {
        "etc/systrace/config.toml",
        "usr/lib/systemd/system/systrace.service",
        "usr/share/man/man1/systrace-daemon.1.gz",
        "usr/share/man/man1/systrace-report.1.gz",
        "usr/share/zsh/vendor-completions/_systrace",
    }
    completion = public_folder / "usr/share/bash-completion/completions/systrace"
    typed = (
        'COMP_WORDS=(systrace rep); COMP_CWORD=1; _systrace systrace rep; echo "${COMPREPLY[@]}"'
    )
    assert output_of("bash", "-c", f". {completion}; {typed}") == "report\n"

    programs = public_folder / "usr/bin"
    script = shutil.copy(TESTS / "workloads/elastic.py", public_folder)
    job = rig.torchrun(script, public_folder / "stop")
    daemon = rig.trace(job, program=programs / "systrace-daemon", cwd="/")

    def steps():
        found = run(programs / "systrace", "report", "--json", daemon.output, cwd="/").stdout
        return [
            rank["rank"]
            for rank in json.loads(found or "{}").get("ranks", [])
            if rank["steps"] > 10
        ]

    wait_for(lambda: steps() == [0, 1], "steps")
    (public_folder / "stop0").touch()
    assert job.finish() == 0
    daemon.wait()


def test_the_rpm_traces_a_job_in_a_clean_root_and_keeps_its_config(rig, puppet_program):
    root = debian_root(rig.folder / "root")
    shutil.copytree(puppet_program.parent, root / "job")
    (root / "etc/group").write_text("root:x:0:\n")
    for name in ("dev", "proc", "sys"):
        (root / name).mkdir(exist_ok=True)
    install = ["rpm", "--root", root, "--nodeps", "--upgrade", "--replacepkgs", package("*.rpm")]
    output_of(*install)
    (root / "etc/systrace/config.toml").write_text('max-age = "90d"\n')
    output_of(*install)
    assert (root / "etc/systrace/config.toml").read_text() == 'max-age = "90d"\n'
    assert "systrace:" in (root / "etc/group").read_text()

    mounts = "".join(f"mount --rbind /{name} {name}; " for name in ("dev", "proc", "sys"))
    inside = ["unshare", "--mount", "sh", "-ec", mounts + 'exec chroot . "$@"', "-"]
    recorder = rig.start(*inside, "systrace", "record", "--", "/job/puppet", cwd=root)

    def has_steps():
        recorder.ask("train 4")
        found = run(SYSTRACE, "report", "--json", root / "systrace-out").stdout
        return any(rank["steps"] for rank in json.loads(found or "{}").get("ranks", []))

    wait_for(has_steps, "steps")
    assert recorder.finish() == 0 and "puppet  1 rank" in recorder.stdout.read()


def test_the_wheel_gives_a_user_a_verdict_in_one_command(rig, puppet_program, public_folder):
    """Real sudo, in a mount namespace whose own sudoers lets `nobody` run this one daemon."""
    environment, job = public_folder / "venv", public_folder / "job"
    output_of("/usr/bin/python3", "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    output_of(*pip, "install", "--no-index", package("*.whl"))
    assert (environment / "lib/systrace/libsystrace_bridge.so").is_file()
    shutil.copytree(puppet_program.parent, job).chmod(0o755)
    rule = f"nobody ALL=NOPASSWD: {environment}/bin/systrace-daemon\n"
    (public_folder / "sudoers").write_text(f"Defaults secure_path=/usr/bin\n{rule}")
    (public_folder / "sudoers").chmod(0o440)

    def as_nobody(command):
        script = f"""
            mount --bind sudoers /etc/sudoers
            exec setpriv --reuid=65534 --regid=65534 --clear-groups \\
                env -i PATH={environment}/bin:{job}:/usr/bin {command}
        """
        return rig.start("unshare", "--mount", "sh", "-ec", script, cwd=public_folder)

    recorder = as_nobody("RANK=3 systrace record -o out -- puppet")
    recorder.ask()
    (rank,) = wait_for(lambda: report(public_folder / "out")["ranks"], "the rank")
    assert os.stat(f"/proc/{rank['pid']}").st_uid == 65534
    wait_for(
        lambda: (recorder.ask("train 4"), report(public_folder / "out"))[1]["ranks"][0]["steps"],
        "steps",
    )
    dump = as_nobody(f"systrace dump --pid {rank['pid']}")
    assert "rank 3" in dump.stdout.read() and dump.wait() == 0
    os.kill(rank["pid"], signal.SIGSEGV)
    verdict = recorder.stdout.read()
    assert recorder.wait() == 128 + signal.SIGSEGV and "FAILED" in verdict and "rank 3" in verdict


def unit_settings():
    lines = (DEPLOY / "systemd/systrace.service").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))


def test_a_tarball_gives_a_config_at_first_and_keeps_it_in_an_upgrade(tmp_path):
    def install_and_start():
        output_of("tar", "-C", tmp_path, "-xf", package("*.tar.gz"))
        command = unit_settings()["ExecStartPre"].removeprefix("+")
        output_of("sh", "-c", re.sub(r" /(etc|usr)/", rf" {tmp_path}/\1/", command))

    config = tmp_path / "etc/systrace/config.toml"
    install_and_start()
    assert config.read_text() == (DEPLOY / "config.toml").read_text()
    config.write_text('max-age = "90d"\n')
    install_and_start()
    assert config.read_text() == 'max-age = "90d"\n'


def test_the_programs_run_on_the_glibc_of_rhel_8(rig, puppet, tmp_path):
    output_of("tar", "-C", tmp_path, "-xf", package("*.tar.gz"))
    programs = [*(tmp_path / "usr/bin").iterdir(), virtual.parts_of("aarch64") / "systrace-daemon"]
    for program in programs:
        versions = re.findall(r"GLIBC_2\.(\d+)", output_of("readelf", "--version-info", program))
        assert max(map(int, versions)) <= 28
    (libraries,) = (PARTS / "conda").glob("*/sysroot/lib64")
    assert (libraries / "libc-2.28.so").exists()
    loader = [libraries / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", libraries]
    output_of(*loader, tmp_path / "usr/bin/systrace-daemon", "--check")
    assert "rank" in output_of(
        *loader, tmp_path / "usr/bin/systrace", "report", TESTS / "recordings/v1"
    )


def test_systemd_starts_restarts_and_stops_the_unit(puppet_program, tmp_path):
    root = debian_root(tmp_path / "root")
    shutil.copytree(puppet_program.parent, root / "job").chmod(0o755)
    shutil.copy(package("*.deb"), root / "job/systrace.deb")
    shutil.copy(virtual.parts_of("x86_64") / "userland/bin/busybox", root / "bin")
    shutil.copy(TESTS / "workloads/systemd.sh", root)
    for name, text in {
        "init": INIT,
        "test.sh": TEST,
        "etc/systemd/system/test.service": UNIT,
        "etc/passwd": "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
        "etc/group": "root:x:0:\nnogroup:x:65534:\n",
        "etc/machine-id": 32 * "1" + "\n",
        "etc/os-release": "ID=debian\n",
        "var/lib/dpkg/status": "",
    }.items():
        (root / name).write_text(text)
    (root / "init").chmod(0o755)
    (root / "mnt").mkdir()
    virtual.boot("x86_64", "6.12", root, "systemd.show_status=no")

    killed, stopped = sorted((tmp_path / "systrace").glob("2*"))
    assert report(killed)["ranks"][0]["steps"] == 4
    found = report(stopped)
    assert (found["ranks"][0]["rank"], found["ranks"][0]["steps"]) == (4, 7)
    assert found["jobs"][0]["finished"] and found["jobs"][0]["labels"] == {"uid": "65534"}
    assert not [text for text in found["unseen"] if "denied" in text or "not permitted" in text]
    assert "puppet.cpp" in output_of(SYSTRACE, "stacks", stopped, "--full")


def test_a_real_api_server_accepts_the_manifests(rig):
    programs, folder = PARTS / "conda/bin", rig.folder
    store, peers, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    log = {"stderr": (folder / "servers.log").open("w"), "cwd": folder}
    urls = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
    ]
    rig.start(
        programs / "etcd",
        *urls,
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        **log,
    )
    output_of("openssl", "genrsa", "-out", folder / "key", "2048")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    rig.start(
        programs / "kube-apiserver",
        *(f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=."),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
        *("--service-account-issuer=test", "--token-auth-file=tokens", "--allow-privileged"),
        **log,
    )

    def kubectl(*words, **options):
        server = [
            f"--server=https://127.0.0.1:{port}",
            "--token=secret",
            "--insecure-skip-tls-verify",
        ]
        return run(programs / "kubectl", *server, f"--cache-dir={folder}/cache", *words, **options)

    wait_for(lambda: kubectl("get", "--raw=/readyz").returncode == 0, "the API server")
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    applied = kubectl(*apply, input=MANIFESTS.read_text())
    assert applied.returncode == 0 and "daemonset.apps/systrace created" in applied.stdout, (
        applied.stderr
    )
    shipper = kubectl(*apply, input=MANIFESTS.with_name("ship.yaml").read_text())
    assert "daemonset.apps/systrace-ship created" in shipper.stdout, shipper.stderr
    misspelt = kubectl(*apply, input=MANIFESTS.read_text().replace("hostPID", "hostPid"))
    assert misspelt.returncode == 1 and "hostPid" in misspelt.stderr


def container(rig, name, root, process, mounts, namespaces, linux=None, **options):
    """Runs one with runc, which makes its cgroups below this process's own."""
    bundle = rig.folder / name
    bundle.mkdir()
    output_of("runc", "spec", cwd=bundle)
    spec = json.loads((bundle / "config.json").read_text())
    del spec["hostname"]
    spec["root"] = {"path": str(root), "readonly": True}
    spec["process"] |= {"terminal": False, "rlimits": []} | process
    spec["mounts"] = [it for it in spec["mounts"] if it["destination"] in ("/proc", "/dev")] + [
        {"source": str(source), "destination": path, "options": ["rbind", mode]}
        for source, path, mode in mounts
    ]
    spec["linux"] |= {"namespaces": [{"type": it} for it in namespaces]} | (linux or {})
    (bundle / "config.json").write_text(json.dumps(spec))
    return rig.start("runc", "--root", rig.folder / "runc", "run", name, cwd=bundle, **options)


def test_set_up_as_the_daemonset_says_it_traces_another_container(rig, node, puppet_program):
    objects = {each["kind"]: each for each in yaml.safe_load_all(MANIFESTS.read_text())}
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    (wanted,) = pod["containers"]
    assert pod["hostPID"] and wanted["securityContext"] == {
        "privileged": True,
        "readOnlyRootFilesystem": True,
    }
    added = re.search(r"ADD (\S+) /", (DEPLOY / "Containerfile").read_text())[1]
    assert package(added.replace("${ARCH}", "x86_64"))
    layout, image = rig.folder / "layout", rig.folder / "image/rootfs"
    layout.mkdir()
    output_of("tar", "-C", layout, "-xf", package("*.oci.tar"))
    output_of("umoci", "unpack", "--image", f"{layout}:{wanted['image']}", image.parent)
    usual = json.loads((image.parent / "config.json").read_text())["process"]["args"]
    assert usual == [*wanted["command"], "--discover"]
    assert "BEGIN CERTIFICATE" in (image / "etc/ssl/certs/ca-certificates.crt").read_text()

    # What the kubelet would make, in this test's folder.
    sources = {}
    for volume in pod["volumes"]:
        is_real = volume.get("hostPath", {}).get("path") == "/sys"
        sources[volume["name"]] = folder = rig.folder / ("/sys" if is_real else volume["name"])
        folder.mkdir(exist_ok=True)
        for name, text in objects["ConfigMap"]["data"].items() if "configMap" in volume else ():
            (folder / name).write_text(text)
    uid, identity = "1b4e28ba-2fa1-11d2-883f-0016d3cca427", os.urandom(32).hex()
    (sources["pods"] / f"vision_trainer-0_{uid}").mkdir()
    fields = {"status.podIP": "127.0.0.1", "spec.nodeName": "node7"}
    variables = {
        it["name"]: it.get("value") or fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
        for it in wanted["env"]
    }
    port, own_port = free_port(), str(wanted["ports"][0]["containerPort"])
    arguments = [
        it.replace("$(POD_IP)", variables["POD_IP"]).replace(own_port, str(port))
        for it in wanted["args"]
    ]
    held = output_of("setpriv", "--dump", "--dump").partition("Effective capabilities: ")[2]
    capabilities = [f"CAP_{name.upper()}" for name in held.split()[0].split(",")]
    process = {
        "args": [*wanted["command"], *arguments, f"--cgroup={node.name}"],
        "env": [f"{name}={value}" for name, value in variables.items()],
        "capabilities": dict.fromkeys(["bounding", "effective", "permitted"], capabilities),
    }
    mounts = [
        (sources[it["name"]], it["mountPath"], "ro" if it.get("readOnly") else "rw")
        for it in wanted["volumeMounts"]
    ]
    memory = int(wanted["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
    privileged = {
        "maskedPaths": [],
        "readonlyPaths": [],
        "resources": {"memory": {"limit": memory}},
    }
    with (rig.folder / "daemon.log").open("w") as log:
        runtime = container(
            rig,
            f"systrace-{identity[:8]}",
            image,
            process,
            mounts,
            ["mount", "ipc", "uts"],
            privileged,
            stderr=log,
        )
    service = Daemon(runtime, sources["recordings"], rig.folder / "daemon.log").wait_until_tracing()
    assert get(port, wanted["livenessProbe"]["httpGet"]["path"]) == "ok\n"

    # Its libraries are at a path that only it has.
    root = debian_root(rig.folder / "other-image")
    shutil.copytree(puppet_program.parent, root / "job").chmod(0o755)
    process = {"args": ["/job/puppet"], "env": ["RANK=2"], "user": {"uid": 1000, "gid": 1000}}
    namespaces = ["mount", "pid", "ipc", "uts", "network"]
    job = container(rig, identity, root, process, [], namespaces)
    job.ask()
    state = json.loads(output_of("runc", "--root", rig.folder / "runc", "state", identity))
    (node.folder / f"pod{uid}" / identity).mkdir(parents=True)
    node.set(f"pod{uid}/{identity}/cgroup.procs", state["pid"])
    wait_for(lambda: "tracing 1 process" in service.messages(), "the job to be traced")
    job.ask("train 6")
    wait_for(lambda: 'job_pod="trainer-0"' in get(port, "/metrics"), "the pod in the metrics")
    service.stop(signal.SIGTERM)
    assert job.finish() == 0

    found = report(service.output)
    assert [(rank["rank"], rank["host"], rank["steps"]) for rank in found["ranks"]] == [
        (2, "node7", 5)
    ]
    labels = {
        "container": identity[:12],
        "namespace": "vision",
        "pod": "trainer-0",
        "pod_uid": uid,
        "uid": "1000",
    }
    assert found["jobs"][0]["labels"] == labels
    stacks = output_of(SYSTRACE, "stacks", service.output, "--full")
    assert "main" in stacks and "puppet.cpp" in stacks
