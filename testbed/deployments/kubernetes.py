"""A real Kubernetes control plane, with no node."""

import contextlib
import json
import subprocess

import requests
import yaml

from testbed.engines.servers import free_port, running, wait_until
from testbed.setup import provision

NAMESPACE = "default"
_ADMIN = "admin-token"


def objects(file):
    return list(filter(None, yaml.safe_load_all(file.read_text())))


class Cluster:
    """etcd, the API server, and the controllers that roll out a Deployment."""

    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self._url, self._stack = (
            f"https://127.0.0.1:{self._port}",
            contextlib.ExitStack(),
        )

    def __enter__(self):
        with self._stack as stack:
            self._start(self._folder)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _run(self, program, *args):
        command = [provision.kubernetes() / program, *args]
        self._stack.enter_context(running(command, self._folder / f"{program}.log"))

    def _start(self, folder):
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._run(
            "etcd",
            *(f"--data-dir={folder}/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            f"--listen-peer-urls={peers}",
        )
        key, tokens = folder / "accounts.key", folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
        tokens.write_text(f"{_ADMIN},admin,admin,system:masters\n")
        self._run(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", f"--secure-port={self._port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self._url}",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={self._config('admin', _ADMIN)}",
            *("--leader-elect=false", "--secure-port=0"),
            "--controllers=deployment,replicaset,serviceaccount",
        )

        def is_ready():
            with contextlib.suppress(OSError, AssertionError):
                return self.call("GET", "serviceaccounts/default")

        wait_until(is_ready, "Kubernetes", 120)

    def _config(self, name, token):
        # Its certificate is its own, and is made only once it has started.
        cluster = {"server": self._url, "insecure-skip-tls-verify": True}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": name}}
            ],
            "current-context": "test",
        }
        (file := self._folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return file

    def config_of(self, account):
        """A kubeconfig with only the rights of a service account."""
        reply = self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})
        return self._config(account, reply["status"]["token"])

    def call(self, method, path, body=None, version="v1", **query):
        """The path is below the namespace. Unknown fields are errors."""
        root = "apis" if "/" in version else "api"
        kind = "merge-patch+json" if method == "PATCH" else "json"
        reply = requests.request(
            method,
            f"{self._url}/{root}/{version}/namespaces/{NAMESPACE}/{path}",
            json=body,
            params=query | {"fieldValidation": "Strict"},
            headers={
                "Authorization": f"Bearer {_ADMIN}",
                "Content-Type": f"application/{kind}",
            },
            verify=str(self._folder / "apiserver.crt"),
            timeout=60,
        )
        assert reply.ok, reply.text
        return reply.json()

    def create(self, document, **query):
        path, version = f"{document['kind'].lower()}s", document["apiVersion"]
        return self.call("POST", path, document, version, **query)

    def roll(self, name):
        """As `kubectl rollout restart` does."""
        change = {"spec": {"template": {"metadata": {"annotations": {"new": "yes"}}}}}
        self.call("PATCH", f"deployments/{name}", change, "apps/v1")

    def is_rolled_out(self, name):
        """Whether a Deployment has all its new pods ready, and no old one left."""
        found = self.call("GET", f"deployments/{name}", version="apps/v1")
        status, pods = (
            found["status"],
            self.call("GET", "pods", labelSelector=f"app={name}"),
        )
        counts = {status.get("updatedReplicas"), status.get("readyReplicas")}
        is_seen = status.get("observedGeneration") == found["metadata"]["generation"]
        return is_seen and {*counts, len(pods["items"])} == {found["spec"]["replicas"]}
