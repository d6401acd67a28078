"""The `[kafka]` section. It never holds a secret, only the name of the file that does."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from stream_knn.config.base import Name, Section
from stream_knn.errors import ConfigError


def read_secret(path: str | None, variable: str) -> str | None:
    """A secret from its file if one is named, otherwise from the environment."""
    if path is None:
        return os.environ.get(variable) or None
    try:
        return Path(path).read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise ConfigError(f"cannot read the secret in {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"cannot read the secret in {path}: it is not UTF-8 text") from None


class Topics(Section, kw_only=True):
    """Topic names. Those left empty are filled in from the config's name."""

    samples: str = ""
    queries: str = ""
    predictions: str = ""
    dead_letters: str = ""
    outcomes: Name | None = None
    keys: str = ""
    alerts: str = ""


class Tls(Section, kw_only=True):
    """An empty table turns TLS on, with the system's certificate authorities."""

    ca_file: Name | None = None
    cert_file: Name | None = None
    key_file: Name | None = None
    key_password_file: Name | None = None

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("`key_file` needs `cert_file`")

    def key_password(self) -> str:
        return read_secret(self.key_password_file, "STREAM_KNN_TLS_KEY_PASSWORD") or ""


class Login(Section, kw_only=True):
    username: Name | None = None
    password_file: Name | None = None

    def _login(self, table: str) -> tuple[str, str] | None:
        prefix = f"STREAM_KNN_{table.upper()}"
        username = self.username or os.environ.get(f"{prefix}_USERNAME")
        password = read_secret(self.password_file, f"{prefix}_PASSWORD")
        if username and password:
            return username, password
        if username or password or table == "sasl":
            key, variable = ("password_file", "PASSWORD") if username else ("username", "USERNAME")
            raise ConfigError(f"set kafka.{table}.{key}, or the variable {prefix}_{variable}")
        return None


class Sasl(Login, kw_only=True):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
    token_file: Name | None = None

    def credentials(self) -> tuple[str, str]:
        login = self._login("sasl")
        assert login is not None
        return login

    def token(self) -> str:
        token = read_secret(self.token_file, "STREAM_KNN_SASL_TOKEN")
        if not token:
            raise ConfigError("set kafka.sasl.token_file, or the variable STREAM_KNN_SASL_TOKEN")
        return token


class Registry(Login, kw_only=True):
    """A Confluent-style schema registry, for Avro."""

    url: Name
    ca_file: Name | None = None

    def __post_init__(self) -> None:
        if "@" in self.url:
            raise ValueError("keep credentials out of `url`; use `username` and `password_file`")
        if not self.url.startswith(("http://", "https://")):
            raise ValueError("`url` must start with http:// or https://")

    def credentials(self) -> tuple[str, str] | None:
        """The user name and password for basic authentication, if there are any."""
        return self._login("registry")


class Kafka(Section, kw_only=True):
    bootstrap: Name = "localhost:9092"
    format: Literal["msgpack", "json", "avro"] = "msgpack"
    envelope: Literal["debezium"] | None = None
    compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None
    topics: Topics = msgspec.field(default_factory=Topics)
    tls: Tls | None = None
    sasl: Sasl | None = None
    registry: Registry | None = None

    def __post_init__(self) -> None:
        if self.format == "avro" and self.registry is None:
            raise ValueError('format = "avro" needs a [kafka.registry] table with its `url`')

    def name_topics(self, prefix: str) -> None:
        for role in ("samples", "queries", "predictions", "dead_letters", "keys", "alerts"):
            if not getattr(self.topics, role):
                setattr(self.topics, role, f"{prefix}.{role.replace('_', '-')}")
