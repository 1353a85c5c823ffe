"""The pydantic types of settings' values. A validator's ValueError says what a value should be."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, SecretStr

from asyncdflash.config.parsing import parse_list

# The optimizers scale the learning rate, and the result must still fit in fp32 (3.4e38).
_MAX_LEARNING_RATE = 1e36


def validate_device(name: str) -> str:
    """Check the spelling of a device's name, but not that this machine has the device."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ValueError("should be cpu, cuda or cuda:N")
    return name


def _expand_home(path: Any) -> Any:
    """Expand `~`, which no shell does in a recipe or after a comma, and refuse an empty path."""
    if path == "":
        raise ValueError("should not be empty")
    if isinstance(path, str | Path):
        # Path.expanduser would also normalise the text, and "./model" would become a Hub id.
        return os.path.expanduser(path)  # noqa: PTH111
    return path


def _validate_printable(path: Path) -> Path:
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", str(path)):
        raise ValueError("should hold no control character, which would break the printed commands")
    return path


def _validate_learning_rate(learning_rate: float) -> float:
    """Refuse only a value so large that it would overflow in the optimizer."""
    if learning_rate > _MAX_LEARNING_RATE:
        raise ValueError("should be a learning rate, such as 0.001")
    return learning_rate


def _validate_base_url(text: str) -> str:
    """Accept an HTTP(S) URL with no place for a secret, since URLs are saved in settings.toml."""
    url = urlsplit(text)
    where_keys_go = "a key goes in generate.api_key, target.api_key or bench.api_key"
    if "@" in url.netloc:
        raise ValueError(f"should hold no password; {where_keys_go}")
    if url.query or url.fragment:
        raise ValueError(f"should end before any ? or #; {where_keys_go}")
    with suppress(ValueError):  # `url.port` raises it if the port is not a number up to 65535.
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text
    raise ValueError("should be a base URL, such as http://localhost:8000/v1")


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", host):
        raise ValueError("should be a host's name alone, such as cdn.example.com or localhost:9000")
    return host


def _validate_api_key(key: SecretStr) -> SecretStr:
    """Refuse a key that is not a valid header value: an HTTP client's error would quote it."""
    if key and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("should be printable ASCII, with no space or line break")
    return key


T = TypeVar("T")
# A list that may also be given as comma-separated text.
CommaList = Annotated[list[T], BeforeValidator(parse_list)]
# A path, a glob or a Hub id, in which `~` is expanded.
Location = Annotated[T, BeforeValidator(_expand_home)]
Device = Annotated[str, AfterValidator(validate_device)]
Devices = Annotated[CommaList[Device], Field(min_length=1)]
Folder = Annotated[Location[Path], AfterValidator(_validate_printable)]
BaseUrl = Annotated[str, AfterValidator(_validate_base_url)]
Host = Annotated[str, AfterValidator(_validate_host)]
ApiKey = Annotated[SecretStr, AfterValidator(_validate_api_key)]
LearningRate = Annotated[PositiveFloat, AfterValidator(_validate_learning_rate)]
Concurrency = Annotated[int, Field(ge=1, le=1000)]
Concurrencies = Annotated[CommaList[Concurrency], Field(min_length=1)]
