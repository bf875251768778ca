# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses a GPU's RDMA card."""

import re
from pathlib import Path

from .settings import PREFIX, Settings

_DEVICES = Path("/sys/class/infiniband")
_LINK_LAYERS = {"IB": "InfiniBand", "Ethernet": "Ethernet"}


def _by_number(device: Path) -> list[int | str]:
    """So that mlx5_2 comes before mlx5_10."""
    pieces = re.split(r"(\d+)", device.name)
    return [int(piece) if piece.isdigit() else piece for piece in pieces]


def _fault(device: Path, settings: Settings) -> str | None:
    port = device / "ports" / str(settings.ib_port)
    if not port.is_dir():
        return f"has no port {settings.ib_port}"
    # A state reads as "4: ACTIVE".
    if (state := (port / "state").read_text().split()[-1]) != "ACTIVE":
        return f"is {state}"
    layer = (port / "link_layer").read_text().strip()
    return None if layer == _LINK_LAYERS[settings.link_type] else f"is {layer}"


def rdma_device(
    settings: Settings, device_index: int, folder: Path = _DEVICES
) -> tuple[str, int | None]:
    """A GPU's RDMA device and GID index. GPUs go round the list, as in AIBrix."""
    if not (devices := settings.devices):
        found = sorted(folder.glob("*"), key=_by_number)
        faults = {device.name: _fault(device, settings) for device in found}
        if not (devices := [name for name, fault in faults.items() if not fault]):
            why = ", ".join(f"{name} {fault}" for name, fault in faults.items())
            raise OSError(
                f"this host has no active {settings.link_type} RDMA device"
                f"{why and f' ({why})'}. Give it one, correct {PREFIX}INFINISTORE_"
                f"LINK_TYPE or _IB_PORT, or set {PREFIX}INFINISTORE_CONNECTION_TYPE=TCP"
            )
    name, _, gid_index = devices[device_index % len(devices)].partition(":")
    return name, int(gid_index) if gid_index else None
