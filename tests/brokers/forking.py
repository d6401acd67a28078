"""Runs `stream-knn` in processes that are forked with its modules and kernels already loaded.

That spares each of them a second of start-up. The tests in `tests/cli/` start it as users do.
"""

import multiprocessing
import os
import sys
from contextlib import suppress
from unittest import mock

from stream_knn.cli import main

_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(["tests.brokers.preloaded"])


class Forked:
    """The part of `subprocess.Popen` that tests use. `constants` are set by their dotted names."""

    def __init__(self, arguments, log, constants=None):
        log.write_text("")
        self._process = _FORKING.Process(target=_run, args=(arguments, log, constants or {}))
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _run(arguments, log, constants):
    with log.open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    for name in [each for each in os.environ if each.startswith("STREAM_KNN")]:
        del os.environ[name]
    for name, value in constants.items():
        mock.patch(name, value).start()
    sys.argv[1:] = map(str, arguments)
    main()
