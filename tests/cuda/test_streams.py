"""The fake's streams show a missing wait as wrong bytes."""

import json
import os
import subprocess
import sys

from testbed import cuda

SCRIPT = """
import json, torch
from fake_gpu import aten

aten.install()
seen = {}
for waits in "nothing", "the stream", "the host":
    x, side = torch.zeros(3, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    x.copy_(x * 2 + 1)
    if waits == "the stream":
        side.wait_stream(torch.cuda.current_stream())
    elif waits == "the host":
        torch.cuda.current_stream().synchronize()
    with side:
        seen[waits] = x.tolist()
print(json.dumps(seen))
"""


def test_work_is_late_unless_it_is_waited_for():
    command = [sys.executable, "-c", SCRIPT]
    seen = json.loads(
        subprocess.check_output(command, env=cuda.environment(os.environ))
    )
    assert seen == {"nothing": [0] * 3, "the stream": [1] * 3, "the host": [1] * 3}
