"""How every command reaches the cluster: one set of client options, and errors with a cause."""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, Final

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import (
    AuthenticationFailedError,
    IllegalSaslStateError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)

from stream_knn.config.kafka import Kafka, Sasl, Tls
from stream_knn.errors import ConfigError
from stream_knn.kafka.aiokafka_internals import connect, lists_brokers, parse_hosts

log = logging.getLogger(__name__)

Options = dict[str, Any]

REQUEST_SECONDS: Final = 30
CONNECT_SECONDS: Final = 5.0
RETRY_SECONDS: Final = 0.5  # after a fault that may last
BACKOFF_SECONDS: Final = 0.1  # while a leader or a coordinator moves, which is usually quick
_CLOSE_SECONDS: Final = 1.0  # with the broker gone, a client's `stop` never returns

_REFUSALS: Final = (
    AuthenticationFailedError,
    IllegalSaslStateError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)


class BrokerError(ConnectionError):
    """The cluster cannot be used. Commands print the cause and exit with 1."""


class _Token(AbstractTokenProvider):  # type: ignore[misc]
    """Reads the token for each new connection, so that whatever renews it needs no restart."""

    def __init__(self, sasl: Sasl) -> None:
        self._sasl = sasl

    async def token(self) -> str:
        return self._sasl.token()


def client_options(kafka: Kafka) -> Options:
    """The arguments that every aiokafka client takes. They hold secrets: never log them."""
    protocol = "SSL" if kafka.tls else "PLAINTEXT"
    options: Options = {
        "bootstrap_servers": kafka.bootstrap,
        "client_id": "stream-knn",
        "request_timeout_ms": REQUEST_SECONDS * 1000,
        "security_protocol": f"SASL_{protocol}" if kafka.sasl else protocol,
        "ssl_context": _ssl_context(kafka.tls) if kafka.tls else None,
    }
    if sasl := kafka.sasl:
        options["sasl_mechanism"] = sasl.mechanism
        if sasl.mechanism == "OAUTHBEARER":
            sasl.token()
            options["sasl_oauth_token_provider"] = _Token(sasl)
        else:
            options["sasl_plain_username"], options["sasl_plain_password"] = sasl.credentials()
        if not kafka.tls and not sasl.mechanism.startswith("SCRAM"):
            log.warning("%s without [kafka.tls] sends the secret unencrypted", sasl.mechanism)
    return options


def _ssl_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError as error:
        raise ConfigError(f"kafka.tls.ca_file = {tls.ca_file!r}: {error}") from None
    if tls.cert_file:
        try:
            context.load_cert_chain(tls.cert_file, tls.key_file, tls.key_password())
        except OSError as error:
            raise ConfigError(
                f"kafka.tls.cert_file = {tls.cert_file!r}: cannot load it and its key ({error}); "
                "check both paths, and the key's password"
            ) from None
    return context


async def reach(options: Options, patience: float = 0) -> None:
    """Wait until a broker answers. A refused login is not tried again."""
    bootstrap = options["bootstrap_servers"]
    try:
        hosts = parse_hosts(bootstrap)
        if not all(host and 0 < port < 1 << 16 and "/" not in host for host, port in hosts):
            raise ValueError
    except ValueError:
        raise ConfigError(f"bootstrap = {bootstrap!r}: write it as HOST:PORT") from None
    deadline, warned = time.monotonic() + patience, False
    while True:
        for host, port in hosts:
            if (cause := await _try_broker(host, port, options)) is None:
                return
        problem = f"cannot reach Kafka at {bootstrap}: {cause}"
        if time.monotonic() >= deadline:
            raise BrokerError(problem)
        if not warned:
            log.warning("%s; trying for %.0f s", problem, patience)
            warned = True
        await asyncio.sleep(RETRY_SECONDS)


async def _try_broker(host: str, port: int, options: Options) -> str | None:
    """None if the broker serves us, else why it might not yet. Raises if it never will."""
    connection = None
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            connection = await connect(host, port, options)
            if not await lists_brokers(connection):
                raise KafkaError
    except _REFUSALS as error:
        cause = error.args[0] if error.args and isinstance(error.args[0], str) else error.message
        raise ConfigError(f"{host}:{port} refused the [kafka.sasl] login: {cause}") from None
    except TimeoutError:
        return f"no answer in {CONNECT_SECONDS:.0f} s"
    except (OSError, KafkaError) as error:
        for each in (error, error.__cause__):
            if isinstance(each, ssl.SSLError) and not isinstance(each, ssl.SSLEOFError):
                raise ConfigError(f"TLS with {host}:{port} failed: {each}") from None
        if connection and options.get("sasl_mechanism") == "OAUTHBEARER":
            # The client does not read the verdict on a token. The broker then serves it nothing.
            raise ConfigError(f"{host}:{port} refused the [kafka.sasl] token") from None
        if isinstance(error, (KafkaError, ConnectionResetError)):
            return "the broker hung up; do [kafka.tls] and [kafka.sasl] match its listener?"
        return "connection refused" if isinstance(error, ConnectionRefusedError) else str(error)
    finally:
        if connection:
            connection.close()
    return None


async def finish_within(seconds: float, *work: Awaitable[Any]) -> None:
    """Give optional work a deadline, which holds even where it ignores being canceled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, timeout=seconds)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        if not task.cancelled() and task.exception():
            log.debug("left unfinished: %r", task.exception())


async def stop_clients(*clients: Any) -> None:
    await finish_within(_CLOSE_SECONDS, *(each.stop() for each in clients))


def run[T](main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but never waits for a client that has lost its broker."""
    loop = asyncio.new_event_loop()
    # aiokafka abandons futures as connections fail. Each failure reaches us by another way.
    loop.set_exception_handler(lambda _, context: log.debug("%s", context["message"]))
    try:
        return loop.run_until_complete(main)
    except KafkaError as error:
        raise BrokerError(f"Kafka failed: {error}") from None
    finally:
        if leftovers := asyncio.all_tasks(loop):
            for task in leftovers:
                task.cancel()
            loop.run_until_complete(asyncio.wait(leftovers, timeout=_CLOSE_SECONDS / 2))
        loop.close()
