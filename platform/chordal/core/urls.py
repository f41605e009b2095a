"""Checking the URL of a Redis or a broker. No message repeats it, since it may hold a password."""

import re
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

Address = tuple[str, int]
_FORMS = (
    "expected redis://[USER:PASSWORD@]HOST:PORT/DB or "
    "sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT]/DB?master=NAME, "
    "with rediss:// or sentinels:// for TLS"
)
_ENCODE = "In a password, write # as %23, / as %2F, ? as %3F, [ as %5B and ] as %5D"


def connection_url(url: str) -> str:
    """Return the URL in a form that redis-py, kombu and Celery all read alike, or raise
    `ValueError`. For `rediss://` the certificate is verified unless the URL says otherwise.

    Left alone, kombu would not verify it, Celery would ask for `ssl_cert_reqs=CERT_REQUIRED`, and
    redis-py would refuse that spelling.
    """
    if not url.startswith(("redis://", "rediss://", "amqp://", "amqps://")):
        return url
    if url.count("://") > 1 and ";" in url:  # Celery's list of brokers to fail over to.
        return ";".join(map(connection_url, url.split(";")))
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise ValueError(f"its host or port can't be read. {_ENCODE}") from None
    _check_ends(url)
    return _verified(url) if parts.scheme == "rediss" else url


def _check_ends(url: str) -> None:
    path, _, query = re.sub(r"^\w+://[^/?]*", "", url).partition("?")
    if "#" in url or "@" in path or "@" in query.partition("=")[0]:
        raise ValueError(f"a character ends its password or host early. {_ENCODE}")


def _verified(url: str) -> str:
    options = dict(parse_qsl(url.partition("?")[2]))
    verify = options.get("ssl_cert_reqs", "required").lower().removeprefix("ssl.")
    options["ssl_cert_reqs"] = verify.removeprefix("cert_")
    if options["ssl_cert_reqs"] not in ("required", "optional", "none"):
        raise ValueError("ssl_cert_reqs must be required, optional or none")
    return f"{url.partition('?')[0]}?{urlencode(options, safe='/', quote_via=quote)}"


def has_hash_tag(prefix: str) -> bool:
    """Whether a Redis Cluster puts all keys with this prefix in one slot."""
    return bool(re.match(r"[^{]*\{[^}]+\}", prefix))


class RedisUrl:
    """What CHORDAL_REDIS_URL says. Raises `ValueError` if it can't be read."""

    def __init__(self, url: str) -> None:
        form = r"(redis|sentinel)(s?)://(?:([^/?]*)@)?([^/?]*)([^?]*)\??(.*)"
        if not (found := re.fullmatch(form, url)):
            raise ValueError(_FORMS)
        _check_ends(url)
        kind, self._tls, self._userinfo, self.hosts, self._path, self._query = found.groups("")
        self._scheme = kind + self._tls
        self.secure = bool(self._tls)
        self.options = options = dict(parse_qsl(self._query))
        if re.search(r"[][]", self._userinfo):
            raise ValueError(f"its host or port can't be read. {_ENCODE}")
        if ";" in self._userinfo + self.hosts + self._path and url.count("://") > 1:
            raise ValueError(f"Celery's list with semicolons won't do here: {_FORMS}")
        port = 6379 if kind == "redis" else 26379
        self.addresses = [*dict.fromkeys(_address(each, port) for each in self.hosts.split(","))]
        if not (database := options.get("db") or self._path.strip("/") or "0").isdecimal():
            raise ValueError(f"its database is no number: {_FORMS}")
        self.database = int(database)
        self.master = options.get("master")
        if bool(self.master) != (kind == "sentinel"):
            raise ValueError(f"sentinel:// and ?master=NAME go together: {_FORMS}")
        user, _, password = map(unquote, self._userinfo.partition(":"))
        self._user = user or options.get("username")
        self._password = password or options.get("password")
        self.login = _login(self._user, self._password)
        """The arguments of AUTH."""
        own = _login(options.get("sentinel_username"), options.get("sentinel_password"))
        self.sentinel_login = own or self.login

    def completed(self, password: str | None, sentinel_password: str | None) -> str:
        """The URL, with these passwords where it has none."""
        userinfo, query = self._userinfo, self._query
        if password and not self._password:
            userinfo = f"{userinfo.partition(':')[0]}:{quote(password, safe='')}"
        if sentinel_password and self.master and "sentinel_password" not in self.options:
            query += f"&sentinel_password={quote(sentinel_password, safe='')}"
        return self._joined(self._scheme, userinfo, self.hosts, self._path, query)

    def for_celery(self) -> str:
        """A URL that Celery reads, with the login, the database and the first address."""
        if not self.master and len(self.addresses) == 1:
            return self.completed(None, None)
        userinfo = ":".join(quote(each or "", safe="") for each in (self._user, self._password))
        tls = {name: value for name, value in self.options.items() if name.startswith("ssl_")}
        query = urlencode(tls, safe="/", quote_via=quote)
        first, path = self.hosts.partition(",")[0], f"/{self.database}"
        return self._joined(f"redis{self._tls}", userinfo if self.login else "", first, path, query)

    def _joined(self, scheme: str, userinfo: str, hosts: str, path: str, query: str) -> str:
        url = f"{scheme}://{f'{userinfo}@' if userinfo else ''}{hosts}{path}"
        url += f"?{query}" if query else ""
        return _verified(url) if self.secure else url


def _address(text: str, default_port: int) -> Address:
    try:
        parts = urlsplit(f"//{text}")
        return parts.hostname or "localhost", parts.port or default_port
    except ValueError:
        raise ValueError(f"its host or port can't be read. {_ENCODE}") from None


def _login(user: str | None, password: str | None) -> tuple[str, ...]:
    if user:
        return user, password or ""
    return (password,) if password else ()
