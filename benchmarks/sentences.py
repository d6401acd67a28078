"""Writes real embeddings for `benchmarks.search`: all-MiniLM-L6-v2 on installed packages' prose.

The lines of docstrings are embedded package by package, so the topic drifts. The model is fetched
from Hugging Face (Apache 2.0).
"""

import argparse
import re
import sysconfig
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
ROWS, BATCH = 150_000, 64
PROSE = re.compile(r"^\W*((?:[A-Za-z][a-z]*,? ){5,}.*)$", re.MULTILINE)


def lines():
    """Each distinct line of six or more words, in order of file."""
    seen = set()
    for folder in dict.fromkeys(map(sysconfig.get_path, ("stdlib", "purelib"))):
        for path in sorted(Path(folder).rglob("*.py")):
            for line in PROSE.findall(path.read_text(encoding="utf-8", errors="replace")):
                if line not in seen:
                    seen.add(line)
                    yield line


def embed(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokens = [each.ids for each in tokenizer.compile().encode_batch(texts)]
    lengths, vectors = np.array(list(map(len, tokens))), np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, 1 + len(alike) // BATCH):
            ids = np.array([tokens[row] for row in rows])
            given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            vectors[rows] = session.run(None, given)[0].mean(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder to write sentences.npy into")
    path = parser.parse_args().data / "sentences.npy"
    np.save(path, embed(list(islice(lines(), ROWS))))
