"""Workers for `--worker-cls`."""

from stagewise_testbed.failing import FailsOnRequest
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators import flashinfer_pcie_ipc_all_reduce
from vllm.v1.worker.gpu_worker import Worker


class FailingWorker(FailsOnRequest, Worker):
    pass


class PcieWorker(Worker):
    """Sets up FlashInfer's PCIe all-reduce as if FlashInfer were installed.

    Its workspace is built only for CUDA graphs, so no call reaches FlashInfer.
    """

    def init_device(self) -> None:
        flashinfer_pcie_ipc_all_reduce._pcie_ipc_available = True
        super().init_device()
        is_on = not get_tp_group().device_communicator.fi_pcie_ipc_ar_comm.disabled
        print(f"Testbed PCIe all-reduce: {is_on}")
