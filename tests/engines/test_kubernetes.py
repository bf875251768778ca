"""The manifests, on a real API server, and a rolling update of real engines."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from testbed import models
from testbed.deployments.kubelet import Kubelet, engine_args
from testbed.deployments.kubernetes import NAMESPACE, Cluster, objects
from testbed.engines import proxy
from testbed.engines.servers import Client, wait_until
from testbed.judges import pairs
from testbed.setup.cache import CHECKOUT

pytestmark = pytest.mark.slow
FOLDER = CHECKOUT / "deploy/kubernetes"
PAIR = objects(FOLDER / "prefill-decode.yaml")
CONTAINERS = {
    each["metadata"]["name"]: each["spec"]["template"]["spec"]["containers"][0]
    for each in PAIR
    if each["kind"] == "Deployment"
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def pod_specs(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from pod_specs(each)


@pytest.mark.parametrize("file", sorted(FOLDER.iterdir()), ids=lambda file: file.name)
def test_the_api_server_takes(cluster, file):
    """Of a custom resource, which it does not know, it is shown the pods."""
    for document in objects(file):
        if not document["apiVersion"].split("/")[0].endswith(("x-k8s.io", "aibrix.ai")):
            cluster.create(document, dryRun="All")
        for spec in pod_specs(document):
            pod = {
                "apiVersion": "v1",
                "kind": "PodTemplate",
                "template": {"spec": spec},
            }
            cluster.create(pod | {"metadata": {"name": "a"}}, dryRun="All")


def test_it_refuses_a_misspelt_field(cluster):
    with pytest.raises(AssertionError, match="unknown field"):
        cluster.create(PAIR[0] | {"spec": PAIR[0]["spec"] | {"replica": 1}})


def test_a_prefill_engine_that_is_stopped_waits_for_its_decoder(launch):
    flags = engine_args(CONTAINERS["prefill"])
    (drain,) = (flag for flag in flags if "shutdown-timeout" in flag)
    draining, hasty = (launch("1x2", args=args) for args in ([drain], []))
    decoder, case = launch("1x1").wait(), draining.model.cases[-2]

    def decode_after_stopping(producer):
        params = pairs.prefill(producer.wait(), case.prompt)
        producer.process.terminate()
        time.sleep(8)
        return decoder.complete(case.prompt, params)

    with pairs.receiving(decoder, len(case.prompt) - 1):
        assert pairs.is_right(decode_after_stopping(draining), case)
    draining.process.wait(30)
    with pytest.raises(requests.HTTPError):
        decode_after_stopping(hasty)


@contextlib.contextmanager
def under_load(client, cases):
    """Yields the count of each outcome, which is whole once the block has ended."""
    outcomes, stop = Counter(), threading.Event()

    def ask(first):
        for case in itertools.islice(itertools.cycle(cases), first, None):
            try:
                reply = client.complete(case.prompt, **pairs.fresh())
                outcomes["right" if pairs.is_right(reply, case) else "wrong"] += 1
            except requests.RequestException as error:
                outcomes[repr(error)] += 1
            if stop.wait(0.1):
                return

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(ask, first) for first in range(3)]
        try:
            yield outcomes
        finally:
            stop.set()
    for job in jobs:
        job.result()


@pytest.mark.timeout(1800)
def test_replacing_every_engine_fails_no_request(cluster, tmp_path, capsys):
    model = models.generated("llama")
    for document in PAIR:
        cluster.create(document)
    args = [
        arg.replace("$(NAMESPACE)", NAMESPACE) for arg in CONTAINERS["router"]["args"]
    ]
    env = {"KUBECONFIG": str(cluster.config_of("router"))}

    def finish_rolling(name):
        def is_done():
            kubelet.raise_any_error()
            time.sleep(1)
            return cluster.is_rolled_out(name)

        wait_until(is_done, f"the {name} pods", 600)

    with (
        Kubelet(cluster, model, tmp_path) as kubelet,
        proxy.running_router(args, "http://127.0.0.1:8000", tmp_path, env) as url,
    ):
        for name in "prefill", "decode":
            finish_rolling(name)
        wait_until(lambda: len(proxy.workers(url)) == 4, "the router to find them")
        first = proxy.workers(url)
        with under_load(Client(url), model.cases[:-1]) as outcomes:
            for name in "prefill", "decode":
                cluster.roll(name)
                finish_rolling(name)
            time.sleep(10)
        assert len(proxy.workers(url) - first) == 4
    with capsys.disabled():
        print(f"\n{dict(outcomes)}")
    assert list(outcomes) == ["right"] and outcomes["right"] > 200
    decoders = [n for name, n in kubelet.received.items() if name.startswith("decode")]
    assert len(decoders) == 4 and all(decoders)
