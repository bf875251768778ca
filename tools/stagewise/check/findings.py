"""What a check finds, and the pieces of a manifest that it points to."""

from dataclasses import dataclass

from stagewise.check.readers.documents import Node


@dataclass(frozen=True)
class Word:
    """A command's argument or a variable's value.

    Attributes:
        text: Its value, or as written if that is known only when the pod runs.
        node: The scalar that holds it.
        known: Whether `text` is its value.
        script: If it is part of a script: that script, and its span there.
    """

    text: str
    node: Node
    known: bool = True
    script: tuple[bytes, int, int] = (b"", 0, 0)

    def line(self) -> int:
        """The line on which it starts."""
        script, start, end = self.script
        fragment = b"".join(script[start:end].split()[:1])
        return self.node.line(fragment.decode(), script.count(fragment, 0, start))


@dataclass(frozen=True, order=True)
class Finding:
    """One fault. It is an `error` if it is certain, and else a `warning`."""

    file: str
    line: int
    severity: str
    code: str
    cause: str
    cure: str


def finding(
    at: Node | Word, certain: bool, code: str, cause: str, cure: str
) -> Finding:
    """A finding at a place in a manifest."""
    source = at.node.source if isinstance(at, Word) else at.source
    severity = "error" if certain else "warning"
    return Finding(source.name, at.line(), severity, code, cause, cure)
