"""s3://: a bucket of S3, or of any store that speaks its protocol."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from ...settings import TierUrl
from ..base import Buffer, Context, Tier, TierError, require_extra
from ..blocks import KEY, PREFIX

T = TypeVar("T")

NUM_READERS = 32
NUM_WRITERS = 8
WRITE_SECONDS = 30.0  # This can be long, since no request waits for a write.
_ENDPOINT = re.compile(r"https?://[^/\s]\S*")
_HINTS = {
    "NoSuchBucket": "Create the bucket",
    "AccessDenied": "Allow s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject",
    "InvalidAccessKeyId": "Check the AWS credentials",
    "SignatureDoesNotMatch": "Check the AWS credentials",
    "redirect": "Set `region` in its URL",
}


class S3Tier(Tier):
    options = ("endpoint", "region")

    def __init__(self, url: TierUrl, context: Context) -> None:
        super().__init__(url, context)
        if not re.fullmatch(r"[\w.-]+", url.host, re.ASCII):
            raise ValueError("use s3://BUCKET/PREFIX, and name a server with ?endpoint=http://HOST:PORT")
        if not _ENDPOINT.fullmatch(url.options.get("endpoint", "https://aws")):
            raise ValueError("its endpoint must start with http:// or https://")
        folders = [*filter(None, url.path.split("/")), PREFIX]
        if "." in folders or ".." in folders:
            raise ValueError("its prefix must not hold . or .. as a folder")
        require_extra("s3", "obstore", "botocore")
        self._prefix = "/".join(folders)
        self._reader: Any = None
        self._writer: Any = None
        self._secrets: set[str] = set()
        self._read_threads = ThreadPoolExecutor(NUM_READERS)
        self._write_threads = ThreadPoolExecutor(NUM_WRITERS)

    def connect(self) -> None:
        import botocore.session

        with self._explained():
            # botocore knows every source of credentials, and obstore reads faster.
            session = botocore.session.get_session()
            credentials = session.get_credentials()
            if credentials is None:
                raise TierError("there are no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
            endpoint = self.url.options.get("endpoint") or _configured_endpoint(session)
            region = self.url.options.get("region") or os.environ.get("AWS_REGION")  # botocore ignores this variable.
            # obstore reads the environment too, and would prefer AWS_ENDPOINT_URL_S3 to a plain `endpoint`.
            config = {"aws_endpoint_url_s3": endpoint, "region": region or session.get_config_variable("region")}
            bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
            trust = {"root_certificate": _read_bundle(bundle)} if bundle else {}
            self._reader = self._open(config, trust, credentials, self.url.timeout)
            self._writer = self._open(config, trust, credentials, max(WRITE_SECONDS, self.url.timeout))
            self._reader.list_with_delimiter("probe")  # A missing bucket would otherwise pass for a missing block.

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return [found is not None for found in self._each(self._read_threads, self._reader.head, keys)]

    def load(self, keys: Sequence[str]) -> list[Buffer | None]:
        return [*self._each(self._read_threads, lambda key: memoryview(self._reader.get(key).bytes()), keys)]

    def save(self, blocks: Mapping[str, memoryview]) -> None:
        def put(key: str) -> object:
            # A multipart upload that is cut off would leave parts that cost money.
            return self._writer.put(key, bytes(blocks[key]), use_multipart=False)

        if None in self._each(self._write_threads, put, blocks):
            raise TierError("the bucket does not exist")

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            with self._explained():
                self._writer.delete(list(keys))

    def list_headers(self, num_bytes: int) -> Iterator[tuple[str, Buffer]]:
        for sizes in self._list():

            def read_header(key: str, sizes: dict[str, int] = sizes) -> Buffer:
                # A server refuses any range of an empty object.
                return memoryview(self._writer.get_range(key, start=0, length=num_bytes) if sizes[key] else b"")

            headers = self._each(self._read_threads, read_header, sizes)
            yield from ((key, header) for key, header in zip(sizes, headers, strict=True) if header is not None)

    def clear(self, prefix: str) -> int:
        count = 0
        for sizes in self._list():
            keys = [key for key in sizes if key.startswith(prefix)]
            self.remove(keys)
            count += len(keys)
        return count

    def _list(self) -> Iterator[dict[str, int]]:
        """Yield the blocks' sizes by their keys, a page at a time."""
        with self._explained():
            for page in self._writer.list(chunk_size=1000):
                yield {each["path"]: each["size"] for each in page if KEY.fullmatch(each["path"])}

    def _open(self, config: Mapping[str, Any], trust: Mapping[str, bytes], credentials: Any, seconds: float) -> Any:
        from obstore.store import S3Store

        def provide() -> Any:
            key, secret, token, *_ = credentials.get_frozen_credentials()
            self._secrets.update(filter(None, (key, secret, token)))
            expiry = datetime.now(UTC) + timedelta(minutes=9)  # botocore renews them with 10 minutes to spare.
            return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

        timeout = timedelta(seconds=seconds)
        return S3Store(
            self.url.host,
            prefix=self._prefix,
            credential_provider=provide,
            client_options={"timeout": timeout, "connect_timeout": timeout, "allow_http": True, **trust},
            retry_config={"max_retries": 2, "retry_timeout": timeout / 2},
            **{name: value for name, value in config.items() if value},
        )

    def _each(self, threads: ThreadPoolExecutor, call: Callable[[str], T], keys: Iterable[str]) -> list[T | None]:
        """Return the call's result for each key, or None for a missing one. No call outlives this method."""
        futures = [threads.submit(_unless_missing, call, key) for key in keys]
        try:
            with self._explained():
                return [future.result() for future in futures]
        finally:
            wait([future for future in futures if not future.cancel()])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn any error into a TierError with a hint and no credentials. A server's error can quote them."""
        try:
            yield
        except TierError:
            raise
        except Exception as error:
            whole = str(error)
            for secret in self._secrets.copy():
                whole = re.sub(rf"(?<![\w/-]){re.escape(secret)}(?![\w-])", "***", whole)
            code = re.search(r"<Code>(\w+)</Code>", whole)
            text = f"the server says {code[1]}" if code else re.split(r"[<\n]", whole)[0] or type(error).__name__
            hint = next((hint for word, hint in _HINTS.items() if word in text), "Check that the server is up")
            if "InvalidCertificate" in whole:
                hint = "Its certificate is not trusted. For a private CA, name its file in AWS_CA_BUNDLE"
            raise TierError(f"{text.rstrip('. ')}. {hint}") from None


def _read_bundle(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise TierError(f"the CA bundle {path} cannot be read ({error.strerror}). Correct AWS_CA_BUNDLE") from None


def _configured_endpoint(session: Any) -> str | None:
    """Return the server that the environment or the profile names, in the order of AWS's own tools."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint and not session.get_config_variable("ignore_configured_endpoint_urls"):
        endpoint = _endpoint_of_profile(session)
    if endpoint and not _ENDPOINT.fullmatch(endpoint):
        raise TierError("the endpoint in AWS_ENDPOINT_URL[_S3] or the AWS profile must start with http:// or https://")
    return endpoint


def _endpoint_of_profile(session: Any) -> str | None:
    profile = session.get_scoped_config()
    s3 = {}
    name = profile.get("services")
    if name:
        # A profile that is meant for another server must not fall back to AWS.
        services = session.full_config.get("services", {}).get(name)
        if not services:
            raise TierError(f"the AWS config file lacks the profile's [services {name}]. Add that section")
        s3 = services.get("s3", {})
        if not isinstance(s3, dict):
            raise TierError(f"[services {name}] of the AWS config file is wrong. Indent endpoint_url below `s3 =`")
    endpoint: str | None = s3.get("endpoint_url") or profile.get("endpoint_url")
    return endpoint


def _unless_missing(call: Callable[[str], T], key: str) -> T | None:
    try:
        return call(key)
    except FileNotFoundError:
        return None
