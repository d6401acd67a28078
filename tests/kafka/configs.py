"""Small configs and records that the broker tests share."""

START = 1_700_000_000

# One feature, unscaled, and every sample among the neighbors: an answer shows the whole window.
LINE = {
    "features": {"x": "number"},
    "targets": {"y": "class"},
    "model": {"adaptive": False, "k": 50, "scale": "none", "index": "exact"},
}
JOINED = LINE | {"kafka": {"topics": {"outcomes": "outcomes"}}}
KEYED = JOINED | {"fields": {"key": "shop"}}
ADAPTIVE = LINE | {"model": {}}
# Samples with 900 long class names, which make a prediction of over a megabyte.
WORDY = [{"id": f"s{n}", "x": n, "y": f"{n:03}" + "あ" * 197} for n in range(900)]


def samples(numbers, **fields):
    return [{"id": f"s{n}", "x": n, "y": "a", **fields} for n in numbers]


def queries(numbers, **fields):
    return [{"id": f"q{n}", "x": n, **fields} for n in numbers]


def ids(records):
    return [record["id"] for record in records]


def window(prediction):
    """The label of each neighbor, by id."""
    neighbors = prediction["neighbors"]
    assert len(set(neighbors["ids"])) == len(neighbors["ids"])
    return dict(zip(neighbors["ids"], neighbors["labels"]["y"], strict=True))


async def window_once(service, condition, **fields):
    """Ask until the window meets a condition, since topics share no order. Returns the answer."""
    for _ in range(500):
        if condition(window(answer := await service.ask({"x": 0, **fields}))):
            return answer
    raise AssertionError(f"the window stays {window(answer)}")
