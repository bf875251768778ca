"""Fetches and builds what the guest boots and runs."""

import re
import shutil
import subprocess
import sys

from testbed.setup import provision
from testbed.setup.cache import CHECKOUT, cached
from testbed.setup.system import require_programs, run

ADDRESS, ROUTER, DEVICE = "10.0.2.15", "10.0.2.2", "rxe0"
_MODULES = (
    "virtio_pci",
    "virtio_net",
    "9pnet_virtio",
    "9p",
    "crc32_generic",
    "rdma_rxe",
)
_INIT = f"""#!/busybox sh
/busybox mkdir /tools /host /proc
/busybox mount -t proc proc /proc
/busybox --install -s /tools
export PATH=/tools
modprobe -a {" ".join(_MODULES)}
mount -t 9p -o ro,cache=loose,msize=1048576 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/var/tmp
ip address add {ADDRESS}/24 dev eth0
ip link set lo up
ip link set eth0 up
ip route add default via {ROUTER}
ulimit -l unlimited
stty -echo -icanon
export PATH=/usr/bin:/usr/sbin
/busybox chroot /host rdma link add {DEVICE} type rxe netdev eth0
echo The guest is up.
exec /busybox chroot /host sh -s
"""


def boot_files():
    """A folder with `kernel` and `initrd`."""

    def build(folder):
        image = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"])
        packages = [re.search(rb"Depends: (\S+)", image)[1].decode(), "busybox-static"]
        run("apt-get", "download", "-qq", *packages, cwd=folder)
        root, initrd = folder / "root", folder / "files"
        for package in folder.glob("*.deb"):
            run("dpkg-deb", "--extract", package, root)
            package.unlink()
        shutil.copy(next(root.glob("boot/vmlinuz-*")), folder / "kernel")
        busybox, modules = (
            next(root.rglob("bin/busybox")),
            next(root.rglob("modules/*/")),
        )
        run(busybox, "depmod", "-b", modules.parents[2], modules.name)
        target = initrd / "lib/modules" / modules.name
        for line in (modules / "modules.dep").read_text().splitlines():
            files = line.replace(":", "").split()
            if files[0].rpartition("/")[2].partition(".")[0] in _MODULES:
                for file in files:
                    (target / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(modules / file, target / file)
        run(busybox, "depmod", "-b", initrd, modules.name)
        shutil.copy(busybox, initrd)
        (initrd / "init").write_text(_INIT)
        (initrd / "init").chmod(0o755)
        names = "\n".join(str(p.relative_to(initrd)) for p in sorted(initrd.rglob("*")))
        with (folder / "initrd").open("wb") as archive:
            pack = [busybox, "cpio", "-o", "-H", "newc"]
            run(*pack, input=names.encode(), cwd=initrd, stdout=archive)
        shutil.rmtree(root)

    return cached("guest", [_INIT], build, "Fetching Debian's kernel for a guest")


def server_environment():
    """A virtual environment for InfiniStore's server."""
    requirements = CHECKOUT / "requirements/infinistore-server.txt"

    def build(folder):
        provision.uv(
            "venv", "-q", "--allow-existing", "--python", sys.executable, folder
        )
        install = ["pip", "install", "-q", "--no-deps", "--compile-bytecode"]
        provision.uv(*install, "--python", folder, "--requirement", requirements)

    inputs = [requirements, sys.version, sys.base_prefix]
    return cached("infinistore", inputs, build, "Installing InfiniStore's server")


def prepare():
    """Does what needs the network, which the sandbox lacks."""
    require_programs(
        **{
            "qemu-system-x86_64": "qemu-system-x86",
            "redis-server": "redis-server",
            "rdma": "iproute2",
            "ibv_devices": "ibverbs-utils ibverbs-providers",
        }
    )
    return boot_files(), server_environment()
