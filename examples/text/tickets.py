"""Routes support tickets by their text, with vectors and cosine distance.

    python examples/text/tickets.py

The tickets are synthetic, and the vectors are hashed letter triples, so that nothing has to be
downloaded. For real text, replace `embed` with a sentence encoder and set `SIZE` to match.
"""

import random
import zlib

import numpy as np

from stream_knn import Model

SIZE = 256
CONFIG = {
    "features": {"text": {"kind": "vector", "size": SIZE}},
    "targets": {"team": "class"},
    "model": {"metric": "cosine"},
}
WORDS = {
    "billing": "invoice refund charged card payment receipt price subscription",
    "shipping": "parcel courier tracking delivery address delayed damaged customs",
    "account": "password login locked email profile username reset verification",
}
FILLER = "hello please help my the is not with again today order problem thanks urgent"


def embed(text):
    vector = np.zeros(SIZE)
    for start in range(len(text) - 2):
        vector[zlib.crc32(text[start : start + 3].lower().encode()) % SIZE] += 1
    return vector


def tickets(count, rng):
    for number in range(count):
        team = rng.choice(list(WORDS))
        words = rng.sample(WORDS[team].split(), 2) + rng.sample(FILLER.split(), 4)
        rng.shuffle(words)
        yield f"t-{number}", " ".join(words), team


def main(count=2000):
    model, texts, right = Model.from_config(CONFIG), {}, 0
    for name, text, team in tickets(count, random.Random(0)):
        ticket = {"id": name, "text": embed(text)}
        right += model.predict_one(ticket).targets["team"].value == team
        model.learn_one(ticket | {"team": team})
        texts[name] = text
    print(f"Routed {right / count:.1%} of {count:,} tickets rightly, each before its label.")

    for text in ("please help my card charged again", "what is the weather in Lisbon?"):
        prediction = model.predict_one({"text": embed(text)})
        warning = f" (low support: {', '.join(prediction.reasons)})" * prediction.low_support
        print(f"\n{text!r} -> {prediction.targets['team'].value}{warning}")
        neighbors = prediction.neighbors
        for name, distance in zip(neighbors.ids[:3], neighbors.distances, strict=False):
            print(f"  {distance:.2f}  {texts[name]}")


if __name__ == "__main__":
    main()
