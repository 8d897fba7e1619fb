"""The error of a collective that did not complete."""

from collections.abc import Mapping

from normfuse.spec import constants

_CAUSES = {
    constants.RANK_MISSING: "did not arrive in time",
    constants.RANK_DISAGREES: "made a different call",
    constants.CALLS_OVERLAP: "ran two calls at once",
    constants.ABORTED: "aborted",
}


def describe(causes: Mapping[int, int]) -> str:
    return "; ".join(f"rank {rank} {_CAUSES[cause]}" for rank, cause in causes.items())


class CollectiveError(RuntimeError):
    """A peer was lost, the ranks disagreed, or one aborted. The communicator is of no more use."""

    def __init__(self, causes: Mapping[int, int]) -> None:
        super().__init__(dict(sorted(causes.items())))

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks at fault, numbered within the group."""
        return tuple(self.args[0])

    def __str__(self) -> str:
        return f"a collective failed: {describe(self.args[0])}; make a new communicator"
