"""What a proof is asked to try, and the lengths of its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from stagewise.errors import StagewiseError
from stagewise.verify.server import NEW_TOKENS, Server

SHORT, MEDIUM = 30, 300
# For an engine that does not say: past most windows, and most indexers' choice.
_UNREPORTED = 2500


@dataclass(frozen=True)
class Plan:
    """The user's options.

    Attributes:
        tolerance: A limit that replaces the one from the engines' noise.
        lengths: Prompts to send beside those that the engines call for.
        load: How many prompts to keep in flight in one more round.
    """

    tolerance: float | None = None
    lengths: Sequence[int] = ()
    load: int = 0

    def choose_lengths(self, *servers: Server, usual: Sequence[int] = ()) -> list[int]:
        """In rising order: `usual`, or else those that cross the engines' spans."""
        shortest = min(servers, key=lambda server: server.max_length)
        room = shortest.max_length - NEW_TOKENS
        if max(self.lengths, default=0) > room:
            raise StagewiseError(
                "too-long",
                f"{shortest.name} takes at most {shortest.max_length} tokens with the "
                f"answer. Give --length at most {room}.",
            )
        crossing = (_crossing(server, room) for server in servers)
        wanted = {*usual} or {SHORT, MEDIUM}.union(*crossing)
        return sorted({min(length, room) for length in wanted}.union(self.lengths))


def _crossing(server: Server, room: int) -> set[int]:
    # A span that no prompt can cross would only make the longest prompt slow.
    spans = {name: size for name, size in server.spans().items() if size < room}
    block = spans.pop("block", 0)
    # The last block is full in one prompt, and partly filled in the other.
    lengths = {2 * block, 2 * block + block // 2} if block else set()
    # With twice its choice, an indexer must leave out half of the tokens.
    lengths |= {
        2 * size if name == "indexer" else size + size // 4 + block
        for name, size in spans.items()
    }
    return lengths if spans else lengths | {_UNREPORTED}
