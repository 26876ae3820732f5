"""The manifests, as Kubernetes' own tools read them. No pod is run."""

import json
import re
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trustme
import yaml
from typer.main import get_command

from controller.api.connections import MAX_HEAD_BYTES
from controller.cli import app
from controller.policy import load_policy
from tests.support.certificates import issue

MANIFESTS = Path(__file__).parents[2] / "deploy/kubernetes"
LAST_REPLIES_S = 5
GIB = 2**30

pytestmark = pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not on PATH")


@pytest.fixture(scope="module", params=["sidecar", "gateway", "jobs"])
def objects(request):
    built = subprocess.check_output(["kubectl", "kustomize", MANIFESTS / request.param])
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}


def memory_needed_bytes(policy):
    """The sum in docs/limits.md, without the gRPC API."""
    uploads, live = policy.uploads, policy.realtime
    buffers = uploads.max_open * 500_000 + policy.api.max_idle_connections * MAX_HEAD_BYTES
    audio = uploads.max_memory + uploads.max_decoded + live.max_connections * live.max_buffered * 48_000
    return GIB / 2 + buffers + audio


def test_the_manifests_agree_with_the_daemon(objects, tmp_path):
    pod = objects["Deployment", "shortcue"]["spec"]["template"]["spec"]
    [daemon] = pod["containers"]
    options = get_command(app).commands["serve"].make_context("serve", daemon["args"][1:]).params
    assert [port["containerPort"] for port in daemon["ports"]] == [options["port"]]
    pause_s = daemon["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pause_s + options["drain"] + LAST_REPLIES_S <= pod["terminationGracePeriodSeconds"]

    policy = Path(options["policy"])
    [mount] = [each for each in daemon["volumeMounts"] if each["mountPath"] == str(policy.parent)]
    assert "subPath" not in mount
    (tmp_path / policy.name).write_text(objects["ConfigMap", "shortcue-policy"]["data"][policy.name])
    bounds, resources = load_policy(str(tmp_path / policy.name)), daemon["resources"]
    assert memory_needed_bytes(bounds) <= GIB * int(resources["limits"]["memory"].removesuffix("Gi"))
    assert bounds.uploads.max_spool <= GIB * int(
        resources["requests"]["ephemeral-storage"].removesuffix("Gi")
    )

    [triton] = options["triton"]
    host, port = triton.split(":")
    if host != "127.0.0.1":
        service = objects["Service", host]["spec"]
        assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", int(port))


def test_a_gpu_pod_is_restarted_when_its_engine_dies_and_updated_without_a_spare_gpu(objects):
    deployment = objects.get(("Deployment", "triton"), objects["Deployment", "shortcue"])["spec"]
    pod = deployment["template"]["spec"]
    [triton] = [it for it in pod["containers"] + pod.get("initContainers", []) if it["name"] == "triton"]
    model = triton["image"].replace("-", "_")
    assert triton["livenessProbe"]["httpGet"]["path"] == f"/v2/models/{model}/ready"
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_only_a_lone_daemon_with_a_lasting_volume_takes_jobs(objects):
    deployment = objects["Deployment", "shortcue"]["spec"]
    pod = deployment["template"]["spec"]
    [state] = [each for each in pod["volumes"] if each["name"] == "state"]
    claim = objects.get(("PersistentVolumeClaim", state.get("persistentVolumeClaim", {}).get("claimName")))
    assert ("--no-jobs" in pod["containers"][0]["args"]) == (claim is None)
    if claim:
        assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
        size_bytes = GIB * int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi"))
        assert load_policy(str(MANIFESTS / "base/policy.yaml")).jobs.max_size < size_bytes


def test_a_network_policy_opens_one_port_of_each_pod_and_only_to_named_pods(objects):
    policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    pods = {name: each["spec"]["template"] for (kind, name), each in objects.items() if kind == "Deployment"}
    for name, pod in pods.items():
        [policy] = [
            each for each in policies if each["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
        ]
        [rule] = policy["ingress"]
        [served] = pod["spec"]["containers"][0]["ports"]
        assert (policy["policyTypes"], rule["ports"]) == (["Ingress"], [{"port": served["containerPort"]}])
        peers = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
        assert peers and all(peers)
        assert name == "shortcue" or peers == [pods["shortcue"]["metadata"]["labels"]]


def test_the_manuals_overlay_gives_every_probe_and_prometheus_tls(tmp_path):
    page = (MANIFESTS.parents[1] / "docs/deploying.md").read_text(encoding="utf-8")
    overlay, patches = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[:2]
    mine = shutil.copytree(MANIFESTS, tmp_path / "kubernetes") / "mine"
    mine.mkdir(exist_ok=True)
    shutil.copy(MANIFESTS / "base/policy.yaml", mine)
    (mine / "kustomization.yaml").write_text(overlay + patches)
    built = yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", mine]))
    pod = next(each for each in built if each["kind"] == "Deployment")["spec"]["template"]
    [daemon] = pod["spec"]["containers"]
    options = get_command(app).commands["serve"].make_context("serve", daemon["args"][1:]).params
    assert str(Path(options["tls_cert"]).parent) in [each["mountPath"] for each in daemon["volumeMounts"]]
    assert {daemon[key]["httpGet"].get("scheme") for key in daemon if key.endswith("Probe")} == {"HTTPS"}
    assert pod["metadata"]["annotations"]["prometheus.io/scheme"] == "https"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(folder, program, flags):
    with (folder / f"{program}.log").open("wb") as log:
        command = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                yield
            finally:
                process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """For an API server of its own, on loopback. Nobody's kubeconfig is read."""
    if not (shutil.which("kube-apiserver") and shutil.which("etcd")):
        pytest.skip("kube-apiserver and etcd are not on PATH")
    folder, authority, token = tmp_path_factory.mktemp("cluster"), trustme.CA(), secrets.token_hex()
    files = issue(folder, authority, "127.0.0.1", trusts=authority)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()
    etcd_url, port = f"http://127.0.0.1:{free_port()}", free_port()
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": f"http://127.0.0.1:{free_port()}",
    }
    api = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "tls-cert-file": files.cert,
        "tls-private-key-file": files.key,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": files.cert,
        "service-account-signing-key-file": files.key,
        "endpoint-reconciler-type": "none",
        "disable-admission-plugins": "ServiceAccount",  # no controller runs to make the default one
    }
    command = ["kubectl", f"--server=https://127.0.0.1:{port}", f"--certificate-authority={files.ca}"]
    command += [f"--token={token}", f"--kubeconfig={folder / 'kubeconfig'}", f"--cache-dir={folder}"]

    def run(*arguments, given=None):
        return subprocess.run([*command, *arguments], input=json.dumps(given), capture_output=True, text=True)

    with ExitStack() as stack:
        stack.enter_context(running(folder, "etcd", etcd))
        stack.enter_context(running(folder, "kube-apiserver", api))
        deadline_s = time.monotonic() + 200
        while run("get", "--raw=/readyz").returncode:
            assert time.monotonic() < deadline_s, (folder / "kube-apiserver.log").read_text()
            time.sleep(1)
        yield run


def test_an_api_server_accepts_them_under_the_restricted_standard(objects, kubectl):
    namespace = f"check-{secrets.token_hex(4)}"
    kubectl("create", "namespace", namespace)
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")

    def apply(*items):
        given = {"apiVersion": "v1", "kind": "List", "items": items}
        strictly = ("--server-side", "--validate=strict", "--warnings-as-errors")
        return kubectl("apply", "-n", namespace, *strictly, "-f", "-", given=given)

    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": each["spec"]["template"]["spec"],
        }
        for (kind, name), each in objects.items()
        if kind == "Deployment"
    ]
    accepted = apply(*objects.values(), *pods)
    assert accepted.returncode == 0, accepted.stderr

    unconfined = pods[0] | {"metadata": {"name": "root"}, "spec": pods[0]["spec"] | {"securityContext": {}}}
    assert "violates PodSecurity" in apply(unconfined).stderr
