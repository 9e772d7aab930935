"""Who may call the server."""

import dataclasses
import hmac
import ipaddress
from collections.abc import Mapping, Sequence

from nmt_jax.errors import UserError
from nmt_jax.server.limits import Refusal
from nmt_jax.text.lines import read_lines


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclasses.dataclass(frozen=True)
class Guard:
    keys: Sequence[str] = ()
    takes_any_host: bool = False

    @classmethod
    def for_address(cls, host: str, key_file: str | None, no_key: bool) -> "Guard":
        keys = (
            list(filter(None, map(str.strip, read_lines(key_file)))) if key_file is not None else []
        )
        if key_file is not None and not keys:
            raise UserError(f"{key_file} has no key. Put one on each line.")
        if not (is_loopback(host) or keys or no_key):
            raise UserError(
                f"Other machines could reach --host={host}. Give --api_key_file=FILE or, to let "
                "anyone translate, --no_api_key."
            )
        return cls(keys, takes_any_host=bool(keys or no_key))

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Another site can point its own name at this machine, and so pass for the same origin."""
        name = headers.get("host", "localhost")
        name = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
        if not (self.takes_any_host or is_loopback(name)):
            raise Refusal(403, "With no key, this server answers only to a loopback address.")

    @staticmethod
    def check_site(headers: Mapping[str, str]) -> None:
        """Browsers send one header or both. Other programs send neither."""
        if site := headers.get("sec-fetch-site"):
            is_own = site in ("same-origin", "none")
        else:
            origin = headers.get("origin")
            is_own = origin is None or origin.partition("://")[2] == headers.get("host")
        if not is_own:
            raise Refusal(403, "Pages from other sites cannot call this server.")

    def check_key(self, field: object, headers: Mapping[str, str]) -> None:
        given = str(field or headers.get("authorization", "").removeprefix("Bearer "))
        typed = given.strip().encode(errors="replace")
        if self.keys and not any(hmac.compare_digest(typed, key.encode()) for key in self.keys):
            raise Refusal(403, "Invalid API key" if given else "This server needs an API key")
