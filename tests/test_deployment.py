"""The Dockerfile and the Kubernetes manifest agree with each other, and with a real server."""

import json
import os
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import yaml

from ninelives import StartupError
from ninelives.cli.command_line import read_flags
from ninelives.cli.main import make_parser
from ninelives.http.addresses import with_environment
from ninelives.http.server import HANDLER_SHUTDOWN_S
from tests.cli.parsing import parse_serve_args
from tests.faults.harness import frozen, kill
from tests.support.servers import run_server

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
SERVERS, HEADLESS, ROUTERS, SERVICE = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
POD, ROUTER_POD = (one["spec"]["template"]["spec"] for one in (SERVERS, ROUTERS))
(CONTAINER,), (ROUTER,) = POD["containers"], ROUTER_POD["containers"]


def instructions(name):
    return re.findall(rf"^{name} (.*)$", DOCKERFILE, re.MULTILINE)


def served(words, *variables):
    """The settings of a server or a router, with these variables set."""
    if words[0] == "route":
        _, settings = read_flags(make_parser(words[:1]).parse_args(words))
    else:
        assert words[0] == "serve"
        *_, settings, notices = parse_serve_args(words[1:])
        assert notices == []
    with mock.patch.dict(os.environ, dict.fromkeys(variables, "1"), clear=True):
        return with_environment(settings)


def test_the_image_serves_on_the_port_that_it_exposes():
    assert json.loads(*instructions("ENTRYPOINT"))[-1] in PROJECT["scripts"]
    words, variables = json.loads(*instructions("CMD")), re.findall(r"(\w+)=", " ".join(instructions("ENV")))
    with pytest.raises(StartupError, match="needs a key"):
        served(words, *variables)
    server = served(words, *variables, "VLLM_API_KEY")
    assert (server.host, [str(server.port)]) == ("0.0.0.0", instructions("EXPOSE"))


def test_the_image_is_built_from_files_and_extras_that_exist():
    copied = {name for line in instructions("COPY") for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert PROJECT["readme"] in copied
    assert all((ROOT / name).exists() for name in copied)
    extras = {name for names in re.findall(r"EXTRAS=(\S+)", DOCKERFILE) for name in names.split(",")}
    assert "cuda" in extras <= PROJECT["optional-dependencies"].keys()


def test_the_pod_fits_the_image():
    for user in (POD["securityContext"], ROUTER_POD["securityContext"]):
        assert instructions("USER") == [f"{user['runAsUser']}:{user['runAsGroup']}"]
    assert {*instructions("VOLUME"), "/tmp"} <= {mount["mountPath"] for mount in CONTAINER["volumeMounts"]}
    assert CONTAINER["image"] == ROUTER["image"] == f"{PROJECT['name']}:{PROJECT['version']}"


@pytest.mark.parametrize(("pods", "service"), [(SERVERS, HEADLESS), (ROUTERS, SERVICE)])
def test_the_services_and_the_health_probes_reach_their_pods_ports(pods, service):
    (container,) = pods["spec"]["template"]["spec"]["containers"]
    variables = [variable["name"] for variable in container["env"]]
    server, (port,) = served(container["args"], "KUBERNETES_SERVICE_HOST", *variables), container["ports"]
    assert (server.host, server.port) == ("0.0.0.0", port["containerPort"])
    probed = {container[name]["httpGet"]["port"] for name in container if name.endswith("Probe")}
    assert probed == {service["spec"]["ports"][0]["targetPort"]} == {port["name"]}
    assert service["spec"]["selector"] == pods["spec"]["template"]["metadata"]["labels"]


def test_the_routers_name_the_servers_own_addresses_and_have_their_key():
    """A headless Service maps no port."""
    assert (HEADLESS["spec"]["clusterIP"], ROUTER["env"]) == ("None", CONTAINER["env"])
    assert ROUTER["args"][1] == f"http://{HEADLESS['metadata']['name']}:{served(CONTAINER['args']).port}"


def test_the_grace_periods_outlast_the_drains():
    pause_s = int(ROUTER["lifecycle"]["preStop"]["exec"]["command"][1])
    for pod, before_s in ((POD, 0), (ROUTER_POD, pause_s)):
        drain_s = served(pod["containers"][0]["args"]).shutdown_timeout
        assert pod["terminationGracePeriodSeconds"] > before_s + drain_s + 2 * HANDLER_SHUTDOWN_S


@pytest.mark.slow
def test_the_health_probes_need_no_key_and_a_workers_restart_costs_only_readiness(tiny):
    (variable,) = (one["name"] for one in CONTAINER["env"] if "secretKeyRef" in one["valueFrom"])
    key, flags = {"x-api-key": "secret"}, [*CONTAINER["args"][2:], "--host=127.0.0.1", "--port=0"]
    with run_server(tiny, *flags, calm=False, env=os.environ | {variable: "secret"}) as server:

        def probes():
            kinds = ("startupProbe", "livenessProbe", "readinessProbe")
            return [server.get(CONTAINER[kind]["httpGet"]["path"])[0] for kind in kinds]

        assert server.get("/v1/models")[0] == 401
        assert probes() == [200, 200, 200]
        with frozen(server.wait_for(lambda: server.status(key)["spares"])[0]["pid"]):
            kill(server.status(key)["workers"][0]["pid"])
            server.wait_for(lambda: server.status(key)["state"] == "recovering")
            assert probes() == [200, 200, 503]
        server.wait_for(lambda: probes() == [200, 200, 200])
