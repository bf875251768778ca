"""Builds and runs images with buildah, in a store of the test's own."""

import json
import os
import subprocess

# How this machine reaches its package index, for the installers in an image.
_INDEX_SETTINGS = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Buildah:
    """`volumes` maps paths in an image to this machine's, mounted read-only."""

    def __init__(self, store, volumes):
        self._command = ["buildah", f"--root={store}/root", f"--runroot={store}/run"]
        mounts = volumes | {
            _CERTIFICATES: os.environ.get("SSL_CERT_FILE", _CERTIFICATES)
        }
        self._sandbox = [
            "--isolation=chroot",
            *(f"--volume={host}:{inside}:ro" for inside, host in mounts.items()),
        ]

    def call(self, *args, check=True):
        result = subprocess.run([*self._command, *args], capture_output=True, text=True)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def container(self, image):
        return self.call("from", "--pull-never", image).stdout.strip()

    def run(self, container, *command):
        return self.call("run", *self._sandbox, container, "--", *command).stdout

    def commit(self, container, image, entry_point=None):
        env = {name: os.environ[name] for name in _INDEX_SETTINGS if name in os.environ}
        env |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], _CERTIFICATES)
        options = [f"--env={name}={value}" for name, value in env.items()]
        if entry_point:
            options.append(f"--entrypoint={json.dumps(entry_point)}")
        self.call("config", *options, container)
        self.call("commit", "--rm", "--disable-compression", container, image)
        return image

    def mount(self, folder):
        """From now on, a folder of this machine is at the same path in containers."""
        self._sandbox.append(f"--volume={folder}:{folder}:ro")

    def build(self, context, base, tag, *options, check=True):
        options += "--pull-never", f"--build-arg=BASE_IMAGE={base}", f"--tag={tag}"
        return self.call("build", *self._sandbox, *options, context, check=check)

    def config(self, image):
        details = json.loads(self.call("inspect", "--type=image", image).stdout)
        return details["OCIv1"]["config"]

    def clear(self):
        self.call("rm", "--all")
        self.call("rmi", "--all", "--force")
