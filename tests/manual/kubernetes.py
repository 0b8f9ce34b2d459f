"""A real Kubernetes API server on loopback. It has no node, so it checks and stores what it is given."""

import json
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support.servers import free_ports

START_TIMEOUT_S = 120


@contextmanager
def kubernetes(folder):
    """Yield the path of a kubeconfig. Its namespace warns of a pod that the `restricted` standard refuses."""
    clients, peers, api = free_ports(3)
    token, key, config = secrets.token_hex(), folder / "accounts.key", folder / "kubeconfig"
    (folder / "tokens.csv").write_text(f"{token},reader,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    cluster = {"server": f"https://127.0.0.1:{api}", "certificate-authority": "apiserver.crt"}
    entries = {
        "clusters": [{"name": "here", "cluster": cluster}],
        "users": [{"name": "here", "user": {"token": token}}],
        "contexts": [{"name": "here", "context": {"cluster": "here", "user": "here"}}],
    }
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "here"} | entries))
    data, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    store = f"""etcd --listen-client-urls={data} --advertise-client-urls={data} --listen-peer-urls={peer}
        --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    server = f"""kube-apiserver --etcd-servers={data} --cert-dir=. --token-auth-file=tokens.csv
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api}
        --endpoint-reconciler-type=none --service-account-issuer=here
        --service-account-key-file={key.name} --service-account-signing-key-file={key.name}"""
    label = ["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "kubernetes.txt").open("w+"))
        for command in (store, server):
            process = stack.enter_context(
                subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            )
            stack.callback(process.kill)
        kubectl = ["kubectl", f"--kubeconfig={config}", f"--cache-dir={folder}", "--request-timeout=10s"]
        due = time.monotonic() + START_TIMEOUT_S
        for words in (["get", "--raw=/readyz"], label):
            while subprocess.run([*kubectl, *words], stdout=log, stderr=log).returncode:
                assert process.poll() is None and time.monotonic() < due, (folder / log.name).read_text()
                time.sleep(0.2)
        yield config
