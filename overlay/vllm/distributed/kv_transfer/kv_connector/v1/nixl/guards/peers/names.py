# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The names under which a worker keeps its records of other engines.

Users can give several engines one `engine_id`, as in a Deployment with replicas. So
a name also holds the random *instance id* of the engine's process, as in
`decode/9f3a61c2...`. Where that is not known, as for an older peer or from a router
that writes the parameters itself, it holds the address: `decode@10.0.0.7:5600`.

One process can thus have two names. Their records share its NIXL agents.
"""

from collections.abc import Iterable, Mapping
from typing import Any


def peer_name(engine_id: str, instance_id: str | None, host: str, port: int) -> str:
    """The name of the engine that a request or a registration describes."""
    return f"{engine_id}/{instance_id}" if instance_id else f"{engine_id}@{host}:{port}"


def names_of(engine_id: str, instance_id: str | None, host: str, port: int) -> set[str]:
    """All that the engine which has answered a handshake may be called."""
    by_process = peer_name(engine_id, instance_id, host, port)
    return {by_process, peer_name(engine_id, None, host, port), engine_id}


def with_aliases(
    names: Iterable[str], agents: Mapping[str, Mapping[Any, str]]
) -> set[str]:
    """The names, and the others of the same processes, given the agents of each."""
    if not (names := set(names)):
        return names
    held = {name: set(each.values()) for name, each in list(agents.items())}
    theirs = set[str]().union(*(held.get(name, ()) for name in names))
    return names | {name for name in held if held[name] & theirs}
