"""The alerts and the dashboard in `deploy/monitoring`, and the tool that tests them."""

import re
import shutil
from urllib.request import urlopen

from testbed.setup.cache import CHECKOUT, cached
from testbed.setup.system import run

FOLDER = CHECKOUT / "deploy/monitoring"


def named():
    """The metrics that they use."""
    text = "".join(file.read_text() for file in FOLDER.iterdir())
    names = re.findall(r"vllm:\w+", text)
    return {re.sub("_(bucket|sum|count)$", "", name) for name in names}


def exported(url):
    """The metrics that an engine declares, even if they have not counted yet."""
    with urlopen(f"{url}/metrics", timeout=60) as reply:
        text = reply.read().decode()
    return set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))


def promtool():
    """Debian's. To install its package would start a server."""

    def build(folder):
        run("apt-get", "download", "-qq", "prometheus", cwd=folder)
        (package,) = folder.glob("*.deb")
        run("dpkg-deb", "--extract", package, folder / "root")
        shutil.move(folder / "root/usr/bin/promtool", folder)
        shutil.rmtree(folder / "root")
        package.unlink()

    return cached("promtool", [], build, "Fetching promtool") / "promtool"
