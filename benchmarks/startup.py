"""How long `--help` takes, and a `replay` of 100 rows with an empty kernel cache and after."""

import gzip
import os
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from benchmarks.common import DELAY_CONFIGS, DELAYS, arguments, show, stream_file, wall_time
from tests.brokers.service import as_toml


def seconds(folder, *words):
    command = [sys.executable, "-m", "stream_knn", *words]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder)}
    spent = wall_time(
        lambda: subprocess.run(command, env=environment, check=True, capture_output=True)
    )
    return f"{spent:.1f}"


def main(data, parts=DELAYS):
    rows = []
    for name in parts:
        with tempfile.TemporaryDirectory() as folder, gzip.open(stream_file(data, name)) as file:
            config, head = Path(folder, "config.toml"), Path(folder, "head.csv")
            tables = DELAY_CONFIGS[name].items()
            config.write_text("".join(f"{key} = {as_toml(table)}\n" for key, table in tables))
            head.write_bytes(b"".join(islice(file, 101)))
            calls = [["--help"], *[["replay", config, head]] * 2]
            rows.append([name, *(seconds(folder, *words) for words in calls)])
    show("Start-up", ["seconds", "--help", "first replay", "second"], rows)


if __name__ == "__main__":
    main(*arguments(__doc__, DELAYS))
