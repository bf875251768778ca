"""The Dockerfile's one step: patch this Python's vLLM and add what the base lacks."""

import importlib.metadata
import importlib.util
import json
import py_compile
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]
RECORD = Path("/etc/stagewise.json")


def run(*command: str | Path) -> None:
    """Run a command whose own output explains a failure."""
    shown = shlex.join(map(str, command))
    print(f"+ {shown}", flush=True)
    if subprocess.call(command):
        sys.exit(f"stagewise: error: this failed, for the reason above: {shown}")


def apply(*options: str) -> dict[str, Any]:
    """Run the applier and return its report."""
    command = [sys.executable, "-B", str(CHECKOUT / "tools/apply.py"), "--json"]
    report: dict[str, Any] = json.loads(
        subprocess.run([*command, *options], stdout=subprocess.PIPE).stdout
    )
    if not report["ok"]:
        cause = report["error"]["message"] if "error" in report else report
        sys.exit(f"stagewise: error: cannot patch this base image: {cause}")
    return report


def installed() -> dict[str, str]:
    """The version of each package that an import would find."""
    found = reversed(list(importlib.metadata.distributions()))
    return {
        re.sub(r"[-_.]+", "-", dist.metadata["Name"]).lower(): dist.version
        for dist in found
        if dist.metadata["Name"]
    }


def installer(python: str) -> list[str]:
    """The command that installs packages for a Python: pip, if the base has it."""
    if importlib.util.find_spec("pip"):
        return [python, "-m", "pip", "install", "--no-cache-dir"]
    if shutil.which("uv"):
        return ["uv", "pip", "install", "--no-cache", "--python", python]
    sys.exit("stagewise: error: the base image has neither pip nor uv. Add one.")


def install(*args: str | Path, may_move: Collection[str] = ()) -> None:
    """Add packages, without moving others that vLLM was built and tested with."""
    command = installer(sys.executable)
    # Only newer installers know the option, and only such a Python needs it.
    if Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists():
        command.append("--break-system-packages")
    held = installed()
    # The base may be an older image of ours.
    for name in ("vllm-stagewise", *may_move):
        held.pop(name, None)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        pins.writelines(f"{name}=={version}\n" for name, version in held.items())
        pins.flush()
        run(*command, "--constraint", pins.name, *args)


def cuda_major() -> str:
    """The major version of CUDA that torch was built for."""
    code = "import torch; print(torch.version.cuda or '')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True)
    if not (major := result.stdout.decode().strip().partition(".")[0]):
        sys.exit(
            "stagewise: error: the base image has no NIXL, and no CUDA build of torch "
            "to choose one by. Install NIXL in the base image."
        )
    return major


def main(release: str) -> None:
    """Fail, and with that fail the build, unless the result is whole."""
    chosen = [f"--vllm={release}"] if release else []
    patched = apply(*chosen)
    pins = json.loads(Path(__file__).with_name(f"{patched['series']}.json").read_text())
    present = installed()
    # KubeRay's probes call the dashboard agent, which only the extra brings.
    install(f"ray[default]=={present.get('ray', pins['ray'])}")
    if "nixl" not in present:
        names = ["nixl"]
        if not pins["nixl"].startswith("0."):
            # It asks for its builds for all CUDA versions; one will do.
            names.append(f"nixl-cu{cuda_major()}")
        install("--no-deps", *(f"{name}=={pins['nixl']}" for name in names))
    install("--force-reinstall", "--no-deps", CHECKOUT)
    install("vllm-stagewise")  # It is there, so this adds only its libraries.

    for path in patched["files"]:
        file = Path(patched["path"]).parent / path
        if file.suffix == ".py" and file.exists():
            py_compile.compile(str(file), doraise=True)
    run(sys.executable, "-m", "ray.scripts.scripts", "--version")
    report = apply("--status", *chosen)
    RECORD.write_text(json.dumps(report, indent=2) + "\n")
    print(f"vLLM {report['vllm_version']} holds the patch set {report['digest']}.")


if __name__ == "__main__":
    main(sys.argv[1])
