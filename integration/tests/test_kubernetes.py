"""The kustomize component: what it renders, what an API server says to it, and its pod played by plain processes."""

import copy
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

import stand_in
from harness import COMMAND, ROOT, TESTS, call, execute
from servers import collector, free_address, load, output, run, wait_until

DEPLOY = ROOT / "deploy"
LABEL = {"cupti-otel/inject": "true"}
KINDS = ["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob", "Pod"]
NAMESPACE = "cupti-otel-test"


def build(folder):
    return list(yaml.safe_load_all(output("kustomize", "build", folder)))


def pod_of(workload):
    spec = workload["spec"].get("jobTemplate", workload)["spec"]
    return spec.get("template", {"spec": spec})["spec"]


def workload(kind, name, labels):
    """It has one bare container, and one with entries in each list that the component adds to."""
    context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    bare = {"name": "bare", "image": "app", "securityContext": context}
    full = bare | {
        "name": "full",
        "env": [{"name": "PYTHONPATH", "value": "/app"}],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    pod = {
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "initContainers": [bare | {"name": "download"}],
        "containers": [bare, full],
        "volumes": [{"name": "data", "emptyDir": {}}],
    }
    job = {"template": {"spec": pod | {"restartPolicy": "Never"}}}
    app = {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": pod}}
    version, spec = {
        "Pod": ("v1", pod),
        "Job": ("batch/v1", job),
        "CronJob": ("batch/v1", {"schedule": "@daily", "jobTemplate": {"spec": job}}),
    }.get(kind, ("apps/v1", app))
    whole = {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}
    return json.loads(json.dumps(whole))


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every-kind")
    workloads = [workload(kind, "traced", LABEL) for kind in KINDS] + [workload("Deployment", "plain", {"a": "b"})]
    (folder / "workloads.yaml").write_text(yaml.safe_dump_all(workloads))
    component = os.path.relpath(DEPLOY / "component", folder)
    (folder / "kustomization.yaml").write_text(f"resources: [workloads.yaml]\ncomponents: [{component}]\n")
    return build(folder)


def find(objects, kind, name=""):
    return next(each for each in objects if each["kind"] == kind and each["metadata"]["name"].startswith(name))


@pytest.mark.parametrize("kind", KINDS)
def test_a_labelled_workload_gains_the_parts_and_loses_nothing(every_kind, kind):
    rendered = copy.deepcopy(find(every_kind, kind, "traced"))
    pod, maps = pod_of(rendered), {each["metadata"]["name"]: each.get("data") for each in every_kind}

    def take(owner, key, count):
        taken, owner[key] = owner[key][-count:], owner[key][:-count]
        if not owner[key]:
            del owner[key]
        return taken

    install, sidecar = take(pod, "initContainers", 2)
    assert (install["args"][0], sidecar["restartPolicy"]) == ("install", "Always")
    assert "collector.yaml" in maps[take(pod, "volumes", 2)[1]["configMap"]["name"]]
    for container in pod["containers"]:
        variables = maps[take(container, "envFrom", 1)[0]["configMapRef"]["name"]]
        assert variables["CUDA_INJECTION64_PATH"].startswith(take(container, "volumeMounts", 1)[0]["mountPath"])
        assert all("fieldRef" in each["valueFrom"] for each in take(container, "env", 4))
    assert rendered == workload(kind, "traced", LABEL)


def test_a_workload_with_no_label_is_left_alone(every_kind):
    assert find(every_kind, "Deployment", "plain") == workload("Deployment", "plain", {"a": "b"})


def test_an_overlay_that_names_the_namespace_gives_its_base_the_config_maps(tmp_path):
    base, overlay = tmp_path / "base", tmp_path / "overlay"
    base.mkdir(), overlay.mkdir()
    (base / "workload.yaml").write_text(yaml.safe_dump(workload("Deployment", "traced", LABEL)))
    (base / "kustomization.yaml").write_text("resources: [workload.yaml]\nnamespace: ml\n")
    component = os.path.relpath(DEPLOY / "component", overlay)
    (overlay / "kustomization.yaml").write_text(f"resources: [../base]\ncomponents: [{component}]\nnamespace: ml\n")
    objects = build(overlay)
    pod = pod_of(find(objects, "Deployment"))
    sources = [each for container in pod["containers"] + pod["initContainers"] for each in container.get("envFrom", [])]
    used = {each["configMapRef"]["name"] for each in sources if "configMapRef" in each}
    used |= {each["configMap"]["name"] for each in pod["volumes"] if "configMap" in each}
    assert used == {each["metadata"]["name"] for each in objects if each["kind"] == "ConfigMap"}
    assert {each["metadata"]["namespace"] for each in objects} == {"ml"}


@pytest.fixture(scope="module")
def dry_run():
    # A variable of our own, so that the test never reaches a developer's cluster by accident.
    config = os.environ.get("CUPTI_OTEL_TEST_KUBECONFIG") or pytest.skip("NOT TESTED: no CUPTI_OTEL_TEST_KUBECONFIG")
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}}
    output("kubectl", "apply", "-f", "-", stdin=json.dumps(namespace), KUBECONFIG=config)

    def apply(objects):
        moved = [each | {"metadata": each["metadata"] | {"namespace": NAMESPACE}} for each in objects]
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return run("kubectl", "apply", *flags, "-f", "-", stdin=yaml.safe_dump_all(moved), KUBECONFIG=config)

    return apply


@pytest.mark.parametrize("folder", ["examples/deployment", "examples/job", "examples/pc-sampling", "gateway"])
def test_a_restricted_namespace_admits(dry_run, folder):
    done = dry_run(build(DEPLOY / folder))
    assert (done.returncode, done.stderr) == (0, "")


def test_it_admits_every_kind_and_would_refuse_a_privileged_sidecar(dry_run, every_kind):
    done = dry_run(every_kind)
    assert (done.returncode, done.stderr) == (0, "")
    privileged = copy.deepcopy(find(every_kind, "Deployment", "traced"))
    del pod_of(privileged)["initContainers"][-1]["securityContext"]
    done = dry_run([privileged])
    assert done.returncode != 0 and "PodSecurity" in done.stderr


def variables_of(container, objects, fields):
    """As the kubelet works them out."""
    variables = {}
    for source in container.get("envFrom", []):
        variables |= find(objects, "ConfigMap", source["configMapRef"]["name"])["data"]
    for each in container.get("env", []):
        value = each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[each["name"]] = value.replace("$(PYTHONPATH)", variables.get("PYTHONPATH", ""))
    return variables


def install_as_a_stranger(container, volume):
    """Under a user id that has no name and owns nothing, if this one may."""
    volume.mkdir()
    volume.chmod(0o777)
    command = shutil.copy(COMMAND, volume.parent / "cupti-otel")
    arguments = [each.replace(container["volumeMounts"][0]["mountPath"], str(volume)) for each in container["args"]]
    stranger = {"user": 54321, "group": 54321} if os.geteuid() == 0 else {}
    subprocess.run([command, *arguments], env={"TMPDIR": "/nowhere"}, cwd="/", check=True, **stranger)


def test_the_jobs_spans_reach_a_backend_through_its_sidecar_and_the_gateway(tmp_path):
    objects = build(DEPLOY / "examples/job")
    pod = pod_of(find(objects, "Job"))
    (install, sidecar), (program,) = pod["initContainers"], pod["containers"]
    fields = {"metadata.name": "job-1", "metadata.uid": "u-1", "metadata.namespace": "ml", "spec.nodeName": "gpu-7"}
    sidecar_at, gateway_at = free_address(), free_address()

    sidecar_text = find(objects, "ConfigMap", pod["volumes"][-1]["configMap"]["name"])["data"]["collector.yaml"]
    listens_at = yaml.safe_load(sidecar_text)["receivers"]["otlp"]["protocols"]["http"]["endpoint"]
    sidecar_config = yaml.safe_load(sidecar_text.replace(listens_at, sidecar_at))
    sidecar_variables = variables_of(sidecar, objects, fields) | {"OTLP_ENDPOINT": f"dns:///{gateway_at}"}
    gateway = load(DEPLOY / "gateway/collector.yaml")
    grpc = gateway["receivers"]["otlp"]["protocols"]["grpc"]
    grpc["endpoint"] = grpc["endpoint"].replace("4317", gateway_at.split(":")[1])
    gateway["exporters"]["otlp_http/traces"]["encoding"] = gateway["exporters"]["otlp_http/metrics"]["encoding"] = (
        "json"
    )

    with tempfile.TemporaryDirectory() as root, stand_in.collector() as (backend, received):
        Path(root).chmod(0o755)
        volume = Path(root, "volume")
        install_as_a_stranger(install, volume)
        variables = {
            name: value.replace("/opt/cupti-otel", str(volume))
            .replace("/workspace", str(TESTS))
            .replace(listens_at, sidecar_at)
            for name, value in variables_of(program, objects, fields).items()
        }
        variables |= {"LD_LIBRARY_PATH": stand_in.build(tmp_path), "CUPTI_OTEL_SHUTDOWN_TIMEOUT": "60s"}
        with collector(gateway_at, gateway, POD_IP="127.0.0.1", TRACES_ENDPOINT=backend, METRICS_ENDPOINT=backend):
            with collector(sidecar_at, sidecar_config, **sidecar_variables):
                done = execute(*call(stand_in.one_request), **variables)
            wait_until("the kernel's span has come", lambda: stand_in.Spans(list(received)).kernels())

    assert done.stderr == ""
    assert stand_in.Spans(received).kernels() == {(json.loads(done.stdout)[0], "add"): 1}
    names = ["service.name", "k8s.pod.name", "k8s.pod.uid", "k8s.namespace.name", "k8s.node.name"]
    assert [received[0]["resource"][name] for name in names] == ["training", *fields.values()]
