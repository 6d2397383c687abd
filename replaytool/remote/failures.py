"""Deciding whether a failed request is worth repeating, and what to tell the user if it is not.

Each of fsspec's back ends raises its own exceptions, and some wrap every failure in a
`FileNotFoundError`. So the HTTP status is looked for along the whole chain of causes. The errors
that are made here quote no credentials, and must be raised without those causes, which may.
"""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from replaytool.errors import DiskError, NotFoundError, RemoteError, ReplayError
from replaytool.urls import Url

_TEMPORARY_STATUSES = {408, 429, 500, 502, 503, 504}
# Names of exceptions are matched, because the libraries that define them may not be installed.
_TEMPORARY_TYPES = re.compile(
    "Timeout|Connect|Payload|Incomplete|Protocol|Streaming|Network|ClientOSError|Proxy|ShortReply"
)
_CREDENTIAL_TYPES = re.compile("Credential|ProfileNotFound|Token|SSO|RefreshError|PermissionError")
_FULL_DISK = {errno.ENOSPC, errno.EDQUOT}
_MAX_PAUSE_SECONDS = 60


class ShortReplyError(Exception):
    """A reply had fewer or more bytes than were asked for."""


class RangesIgnoredError(Exception):
    """A server was asked for part of a file, and began to send all of it."""


def is_temporary(error: BaseException) -> bool:
    """Return whether a failure may pass, as time-outs, dropped connections and throttling do."""
    if isinstance(error, ReplayError):
        return False
    if (status := _status(error)) is not None and status >= 400:
        return status in _TEMPORARY_STATUSES or isinstance(error, TimeoutError)
    return _has_type(error, _TEMPORARY_TYPES)


def requested_pause(error: BaseException) -> float:
    """Return the seconds that a server's Retry-After header asks for, or 0."""
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None)
        if isinstance(headers, Mapping):
            with suppress(KeyError, ValueError):
                return min(int(headers["Retry-After"]), _MAX_PAUSE_SECONDS)
    return 0


def explained(url: Url, error: Exception) -> ReplayError:
    """Return the error for a failure that is not temporary."""
    if isinstance(error, ReplayError):
        return error
    if isinstance(error, OSError) and error.errno in _FULL_DISK:
        cause = f"{url}: the file cannot be saved on this machine ({error.strerror})"
        return DiskError(cause, remedy="Free some space, or pass a smaller cache_bytes")
    status, said = _status(error), details(url, error)
    is_forbidden = str(error).startswith("Forbidden:")  # which is all that gcsfs keeps of a 403
    if status in (401, 403) or is_forbidden or _has_type(error, _CREDENTIAL_TYPES):
        remedy = (
            "Check your credentials, and that they allow this. For a public S3 bucket, pass "
            "--storage-option anon=true"
        )
        if url.access.lacks_secrets:
            remedy = (
                "Credentials are left out of pickles, so put them in this process's environment "
                "or configuration files"
            )
        return RemoteError(f"{url}: access was refused ({said})", remedy=remedy)
    if any("NoSuchBucket" in str(cause) for cause in _causes(error)):
        return MissingBucketError(
            f"{url}: the bucket does not exist", remedy="Check its name and the endpoint"
        )
    if status == 404 or (status is None and isinstance(error, FileNotFoundError)):
        return not_found(url)
    remedy = "Check the URL and the storage options"
    return RemoteError(f"{url}: the request failed ({said})", remedy=remedy)


class MissingBucketError(RemoteError, FileNotFoundError):
    """A bucket does not exist, as opposed to a file in it."""


def not_found(url: Url) -> NotFoundError:
    return NotFoundError(f"{url}: there is no such file or folder", remedy="Check the URL")


def details(url: Url, error: BaseException) -> str:
    """Return a library's own words for a failure, as one line that holds no credentials."""
    *_, root_cause = _causes(error)
    text = " ".join(str(root_cause).split()) or type(root_cause).__name__
    for secret in sorted(url.access.secrets, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
    # A redirect may have led to another signed URL.
    return re.sub(r"\?[^\s'\"]+|(?<=://)[^/\s]+@", "", text)[:300]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__


def _has_type(error: BaseException, names: re.Pattern[str]) -> bool:
    return any(
        names.search(kind.__name__) for cause in _causes(error) for kind in type(cause).__mro__
    )


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an exception of aiohttp, botocore, gcsfs or httpx."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            own = vars(cause).get("status") or vars(cause).get("code")
            status = getattr(response, "status_code", own)
        if isinstance(status, int):
            return status
    return None
