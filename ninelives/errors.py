"""Every error that ninelives raises on purpose."""


class NinelivesError(Exception):
    """The base of the errors below."""

    index: int | None = None  # the item that the error is about, in a list or in `map`


class StartupError(NinelivesError):
    """The settings or the model's files cannot work. The message is one sentence that says why."""


class UnreadableWeights(StartupError):
    """A weights file is missing, cut short or cannot be read. Its storage may yet come back."""


class NotNative(StartupError):
    """The model's family lacks something that config.json asks for, and transformers' code may have it."""


class InvalidRequest(NinelivesError, ValueError):
    """The request is at fault, and nothing is held for it. `param` names the field, if one is to blame."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class TooLarge(InvalidRequest):
    """A text or a conversation is past a limit of size, so a part of it may pass."""


class OverBudget(TooLarge):
    """The call needs more of the host's memory budget than any one call may have."""


class OtherModel(InvalidRequest):
    """A call's record was made with another model or another release, so this engine cannot go on with it."""


class RequestFailed(NinelivesError):
    """This request could not be finished. The engine and its other requests carry on."""


class RequestQuarantined(RequestFailed):
    """This request crashes the engine whenever it runs, so it must not be sent again."""


class RequestAborted(RequestFailed):
    """An operator has ended this request."""


class EngineBusy(NinelivesError):
    """The engine cannot take the request now. Trying again later is safe."""


class NoRoom(EngineBusy):
    """A queue or the memory budget is full. A call that may wait tries again by itself."""


class TenantThrottled(EngineBusy):
    """Too many of this tenant's requests have crashed the engine, so its calls are refused for a while."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class WeightsChanged(EngineBusy):
    """The weights were replaced before this call had finished. All that it gave is of the old ones."""


class EngineFailed(NinelivesError):
    """The engine has given up or was closed, and will serve nothing more."""


class InvariantError(NinelivesError):
    """A bug in ninelives, caught by a check. A supervisor contains it, and users never receive it."""


class PeerLost(Exception):
    """A collective has failed, so this rank can do nothing more."""


def first_sentence(error: Exception) -> str:
    """Cut another library's message down to a clause for one of ours."""
    words = " ".join(str(error).split()) or type(error).__name__
    return words.partition(". ")[0][:300].rstrip(".")


def first_line(error: Exception) -> str:
    """Like `first_sentence`, for torch's messages, which go on with a trace or with general advice."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def last_line(output: bytes) -> str:
    """Return the last line that a failed process printed, which is usually its error."""
    return output.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")


def record_mismatch(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The record is not of this call: {reason}.", "record")
