"""Workers of one model, each with a state folder of its own, as a StatefulSet runs them."""

from contextlib import AsyncExitStack


class Fleet:
    """Each worker goes by the name of its folder."""

    def __init__(self, service, **settings):
        self._service, self._settings = service, settings
        self._stacks, self.workers = {}, {}

    def folder(self, name):
        return self._service.folder / name

    async def start(self, *names):
        for name in names:
            self._stacks[name] = stack = AsyncExitStack()
            worker = self._service.worker(self.folder(name), **self._settings)
            self.workers[name] = await stack.enter_async_context(worker)
            await self.settle()

    async def stop(self, *names):
        for name in names:
            del self.workers[name]
            await self._stacks.pop(name).aclose()

    async def restart(self):
        """Restart one at a time. The others take over in between."""
        for name in list(self.workers):
            await self.stop(name)
            await self.settle()
            await self.start(name)

    async def settle(self):
        """Wait until every shard has one owner, which has read all that it was sent."""
        count = self._service.client.partitions(self._service.topics.queries)

        def is_settled():
            monitors = [each.monitor for each in self.workers.values()]
            return sorted(n for each in self.shares().values() for n in each) == [
                *range(count)
            ] and all(
                each.is_ready and each.group.rebalancing_since is None and not each.lag().total()
                for each in monitors
            )

        await self._service.until(is_settled)

    def shares(self):
        return {name: sorted(each.monitor.manager.shards) for name, each in self.workers.items()}

    def files_with(self, text, name):
        """The names of the files in a folder that hold `text`."""
        while True:
            try:
                paths = list(self.folder(name).iterdir())
                return {path.name for path in paths if text in path.read_bytes()}
            except FileNotFoundError:  # A snapshot was renamed meanwhile.
                continue

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop(*self.workers)
