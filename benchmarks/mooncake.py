"""vLLM's Mooncake connectors in the rig, over TCP."""

import os
import sys
from typing import Any
from unittest.mock import patch

from benchmarks.rig import Rig
from benchmarks.settings import PACKAGES_VARIABLE
from testbed.engines.servers import free_port
from vllm.config import KVTransferConfig

CONNECTORS = {"pull": "MooncakePullConnector", "push": "MooncakeConnector"}


class Probe:
    """Mooncake needs libibverbs, libnuma and libcurl of the system."""

    def runs_by_itself(self) -> bool:
        return False

    def find_fault(self) -> str | None:
        sys.path.append(os.environ.get(PACKAGES_VARIABLE, ""))
        try:
            import mooncake.engine  # noqa: F401
        except ImportError as error:
            return str(error)
        return None


class MooncakeRig(Rig):
    def __init__(
        self,
        model: Any,
        layout: str,
        role: str,
        mode: str,
        settings: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        sys.path.append(os.environ[PACKAGES_VARIABLE])
        self._port = free_port()
        os.environ["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(self._port)
        # By default it refuses a request with as many pieces as an aged pool gives.
        os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = "65535"
        os.environ["MC_LOG_LEVEL"] = "ERROR"
        config = KVTransferConfig(
            kv_connector=CONNECTORS[mode],
            kv_role=role,
            kv_connector_extra_config={"mooncake_protocol": "tcp"} | (settings or {}),
        )
        # It asks which GPU it has, and there is none.
        with patch("torch.accelerator.current_device_index", return_value=0):
            super().__init__(
                model, layout, role=None, kv_transfer_config=config, **options
            )

    def prefill(self, prompt: list[int], name: str, **params: Any) -> dict[str, Any]:
        super().prefill(prompt, name, transfer_id=name)
        return self.decode_params(name)

    def decode_params(self, name: str) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "remote_bootstrap_addr": f"http://127.0.0.1:{self._port}",
            "remote_engine_id": self.config.kv_transfer_config.engine_id,
            "transfer_id": name,
        }
