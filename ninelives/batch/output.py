"""A batch's output file, in vLLM's format. It is only appended to, by one run, and only by its own job."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ninelives import StartupError
from ninelives.batch.input import InputFile
from ninelives.batch.job import FORMAT_VERSION, ID_START, Job, read_line_id
from ninelives.http.errors import HttpError

_LINE_START = f'{{"id":"{ID_START}{FORMAT_VERSION}-'.encode()
_VERSIONED = re.compile(rb'\{"id": ?"%b([0-9]{1,9})-' % ID_START.encode())
_WHOLE_ID = re.compile(rb'\{"id": ?"([-a-z0-9]{1,200})"')


class _Written(msgspec.Struct, gc=False):
    id: str


_decode = msgspec.json.Decoder(_Written).decode
_encode = msgspec.json.Encoder().encode


def output_line(line_id: str, custom_id: str | None, request_id: str, reply: bytes | HttpError) -> bytes:
    """One line in vLLM's format, where a refusal has its status, no body, and the error beside it."""
    if isinstance(reply, HttpError):
        status, body, error = reply.status, b"null", reply.body()
    else:
        status, body, error = 200, reply, b"null"
    response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
    return (
        _encode({"id": line_id, "custom_id": custom_id, "response": response, "error": msgspec.Raw(error)})
        + b"\n"
    )


class OutputFile:
    def __init__(self, path: Path, descriptor: int, requests: InputFile) -> None:
        """Marks the requests that it has answers to, and changes nothing. Raises StartupError."""
        self.path, self._descriptor = path, descriptor
        self.job: Job | None = None  # that it has lines of
        self.count = 0
        self.has_begun = False  # so it is known to be this run's own
        self._whole_bytes = 0
        if requests.mark_done(self._ordinals(requests)) != self.count:
            raise self._refusal("answers a request twice, so it has been edited")

    def begin(self, job: Job) -> Job:
        """The job to go on with, which has its first run's time. A torn last line is dropped."""
        if problem := self.job and job.difference(self.job):
            raise self._refusal(problem)
        os.ftruncate(self._descriptor, self._whole_bytes)
        self.has_begun = True
        return self.job or job

    def append(self, line: bytes) -> None:
        """Unbuffered, so a kill loses only what still ran. After an error nothing more may be appended."""
        rest = memoryview(line)
        with self._writing():
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        self.count += 1

    def finish(self) -> None:
        with self._writing():
            os.fsync(self._descriptor)
        if not os.fstat(self._descriptor).st_nlink:
            raise StartupError(f"{self.path} was deleted or replaced during the run, so its lines are lost.")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"{self.path} cannot be written: {error.strerror}.") from None

    def _ordinals(self, requests: InputFile) -> Iterator[int]:
        with open(self._descriptor, "rb", closefd=False) as file:
            number = 0
            while start := file.readline(len(_LINE_START) + 16):  # a foreign file may be one vast line
                number += 1
                if start.isspace() and start.endswith(b"\n"):
                    self._whole_bytes += len(start)
                    continue
                self._check_start(start, number)
                line = start if start.endswith(b"\n") else start + file.readline()
                if not line.endswith(b"\n"):
                    self._check_torn(line, number, requests)
                    return
                yield self._ordinal_of(line, number, requests)
                self._whole_bytes += len(line)
                self.count += 1

    def _check_start(self, start: bytes, number: int) -> None:
        if found := _VERSIONED.match(start):
            if (version := int(found[1])) != FORMAT_VERSION:
                raise self._refusal(f"has format {version}, and this release writes {FORMAT_VERSION}")
        elif not _LINE_START.startswith(start.rstrip(b"\0")) or not (self.job or start.strip(b"\0")):
            raise self._refusal(f"has a line {number} that run-batch did not write")

    def _check_torn(self, line: bytes, number: int, requests: InputFile) -> None:
        """Check a torn last line.

        It is dropped, so it must be this job's as far as it goes. After a power cut it ends in zeros.
        """
        if (whole := _WHOLE_ID.match(line)) and (found := read_line_id(whole[1].decode())):
            self._adopt(found[0], number, requests)
        elif not requests.digest.encode().startswith(
            line.rstrip(b"\0")[len(_LINE_START) :].partition(b"-")[0]
        ):
            raise self._refusal(f"holds the answers to other requests than {requests.path} has")

    def _ordinal_of(self, line: bytes, number: int, requests: InputFile) -> int:
        try:
            found = read_line_id(_decode(line).id)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            found = None
        if found is None:
            raise StartupError(f"{self.path} is damaged at line {number}; delete that line to run it again.")
        job, ordinal = found
        self._adopt(job, number, requests)
        return ordinal

    def _adopt(self, job: Job, number: int, requests: InputFile) -> None:
        if not requests.digest.startswith(job.input):
            raise self._refusal(f"holds the answers to other requests than {requests.path} has")
        if job != (self.job or job):
            raise self._refusal(f"holds the lines of another job from line {number} on")
        self.job = job

    def _refusal(self, problem: str) -> StartupError:
        return StartupError(f"{self.path} {problem}. It is left as it is; name another output, or delete it.")


@contextmanager
def open_output(path: Path, requests: InputFile) -> Iterator[OutputFile]:
    """The lock ends with the process, however that ends. Raises StartupError."""
    if path.exists() and not stat.S_ISREG(path.stat().st_mode):
        raise StartupError(f"{path} is not a plain file, which a run needs to carry on; name one with -o.")
    if path.exists() and path.samefile(requests.path):
        raise StartupError(f"{path} is the input too; name another output.")
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"Another run is writing {path}; wait for it, or name another output."
            ) from None
        yield OutputFile(path, descriptor, requests)
    finally:
        os.close(descriptor)
