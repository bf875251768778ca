"""One HTTP address, and the Prometheus metrics that it serves."""

import time
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from stagewise.errors import StagewiseError

KEY_VARIABLE = "VLLM_API_KEY"
_TITLES = {"router": "router", "metrics": "decoder"}


class Refused(StagewiseError):
    """A server answered with an error."""


class Endpoint:
    """A server all of whose replies must come before one deadline."""

    def __init__(self, role: str, url: str, key: str | None, deadline: float) -> None:
        """`role` is the flag that gave the URL."""
        self.deadline = deadline
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
            if address.scheme not in ("http", "https") or not address.host:
                raise httpx.InvalidURL("it is not HTTP")
        except httpx.InvalidURL as error:
            raise StagewiseError(
                "bad-url", f"--{role} is no URL: {error}. Write it as http://host:8000."
            ) from None
        self.address = address.netloc.decode()
        self.name = f"the {_TITLES.get(role, f'{role} engine')} at {self.address}"
        self._client = httpx.Client(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            base_url=address.copy_with(
                path=address.path.rstrip("/").removesuffix("/v1")
            ),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    @property
    def seconds_left(self) -> float:
        """Until the deadline."""
        return self.deadline - time.monotonic()

    def metrics(self) -> dict[str, float]:
        """Its metrics, each summed over its labels. Empty if it has none.

        One that has a `source` is also given for each, as `NAME VALUE`.
        """
        totals: dict[str, float] = {}
        for sample in self._samples():
            label = sample.labels.get("source")
            for name in (sample.name, f"{sample.name} {label}"):
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    def _samples(self) -> list[Sample]:
        try:
            text = self._call("GET", "/metrics").text
            families = text_string_to_metric_families(text)
            return [sample for family in families for sample in family.samples]
        except (Refused, ValueError):
            return []

    def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        left = max(self.seconds_left, 0.001)
        try:
            reply = self._client.request(method, path, timeout=left, **options)
        except httpx.TimeoutException:
            raise StagewiseError(
                "timeout",
                f"{self.name} did not answer {path} in time. See its log for a "
                "failed handshake. If it is only slow, raise --timeout.",
            ) from None
        except httpx.HTTPError as error:
            raise StagewiseError(
                "unreachable",
                f"cannot reach {self.name}: {error}. Check the URL and the engine.",
            ) from None
        if reply.status_code in (401, 403):
            raise Refused(
                "unauthorized",
                f"{self.name} wants an API key. Set {KEY_VARIABLE} to it.",
            )
        if not reply.is_success:
            said = " ".join(reply.text.split())[:400]
            raise Refused(
                "bad-request" if reply.status_code in (400, 422) else "refused",
                f"{self.name} answered {path} with {reply.status_code}: {said}. "
                "See its log.",
            )
        return reply
