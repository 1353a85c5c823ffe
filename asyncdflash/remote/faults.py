"""The failures of a request to a server after which another try may succeed."""

from enum import StrEnum

# No pause before a retry is longer, whatever a server's Retry-After header asks for.
_MAX_PAUSE_SECONDS = 120.0


class FaultCause(StrEnum):
    """The kinds of `Fault`. Each value is a clause about the server, and quotes nothing."""

    UNREACHABLE = "nothing answers there"
    CONNECTION_LOST = "the connection was lost"
    TIMEOUT = "it has not answered in time"
    IDLE = "it has not answered since it was last idle"
    ERROR_STATUS = "it answers with an error"
    NOT_A_COMPLETION = "its answer is not a completion"
    ABORTED = "it gave up on the request"
    NO_TOKEN_IDS = "it gives no token ids"
    NO_FILE_NAMED = "it names no file of hidden states"
    FILE_INACCESSIBLE = "its file cannot be read or deleted"
    FILE_DAMAGED = "it left a file that is damaged, or holds no hidden states"
    FILE_TRUNCATED = "it left a file that is cut short"
    WRONG_TOKENS = "it gave the states of other tokens"
    WRONG_SHAPE = "it gave states of the wrong shape"
    NOT_FINITE = "it gave states that are not finite"


class Fault(Exception):
    """A request that a server has failed, and that is worth another try.

    Attributes:
        cause: The kind of fault. Its value is the message, unless a fuller `message` is given.
        details: What the HTTP library said, with the API key hidden.
        status: The HTTP status, if an error status is the fault.
        retry_after: The seconds that the server asks its clients to wait.
    """

    def __init__(
        self,
        cause: StrEnum,
        message: str = "",
        *,
        details: str = "",
        status: int | None = None,
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message or str(cause))
        self.cause = cause
        self.details = details
        self.status = status
        self.retry_after = retry_after

    def pause_before_retry(self, scheduled_seconds: float) -> float:
        """Return the seconds to wait: as scheduled, or longer if the server asks for that."""
        return min(max(scheduled_seconds, self.retry_after), _MAX_PAUSE_SECONDS)
