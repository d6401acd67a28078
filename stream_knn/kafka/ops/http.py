"""The worker's HTTP listener: /healthz, /readyz and /metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from stream_knn.errors import UserError
from stream_knn.kafka.ops.metrics import WorkerCollector
from stream_knn.kafka.ops.monitor import Monitor

_TEXT_FORMAT: Final = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def serve(monitor: Monitor, host: str, port: int) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(WorkerCollector(monitor))
    ProcessCollector(registry=registry)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        cause = monitor.why_unready
        return web.Response(text=f"{cause or 'ready'}\n", status=503 if cause else 200)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _TEXT_FORMAT})

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UserError(f"--http {host}:{port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()
