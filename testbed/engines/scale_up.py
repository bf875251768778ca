"""Has vLLM's actor manager grow onto the Ray node at an address.

It prints the state in which that leaves the new engine's placement group.
"""

import sys
from unittest.mock import Mock

import ray

from vllm.v1.engine.utils import CoreEngineActorManager

ray.init()
group = ray.util.placement_group([{f"node:{sys.argv[1]}": 0.001}])
manager = Mock(local_engine_actors=[Mock()], remote_engine_actors=[], env_vars_dict={})
manager.add_dp_placement_groups.return_value = [group], [0]
try:
    CoreEngineActorManager.scale_up_elastic_ep(manager, Mock(), 2, 0)
finally:
    print(ray.util.placement_group_table(group)["state"])
