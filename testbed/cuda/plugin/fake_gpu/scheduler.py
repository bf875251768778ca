"""A scheduler for `--scheduler-cls`, for a moment that no client can aim at."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import RequestStatus


class LeavingScheduler(AsyncScheduler):
    """A request with "leaves" in its id is aborted between its load and its step."""

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        leaving = [
            name for name in self.finished_recving_kv_req_ids if "leaves" in name
        ]
        self.finish_requests(leaving, RequestStatus.FINISHED_ABORTED)
        return super().schedule(*args, **kwargs)
