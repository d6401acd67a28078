"""Prints one order's predictions, a line each, from JSON Lines on standard input.

stream-knn tail examples/orders/orders.toml | python examples/orders/follow.py o-17
"""

import argparse
import json
import sys


def minute(time):
    return time[:16].replace("T", " ") if time else "unknown"


def describe(prediction):
    if "error" in prediction:
        return prediction["error"]
    late = prediction["targets"]["late"]
    risk = "?" if late["value"] is None else f"{late['probabilities'].get('1', 0):.0%}"
    return (
        f"{minute(prediction['time'])}  {prediction['trigger']:<6}  {prediction['status'] or '':<7}"
        f"  risk {risk:>4}  ETA {minute(late['eta'] and late['eta']['p50'])}"
        f"  due {minute(late['due_time'])}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print one order's predictions.")
    parser.add_argument("id")
    id = parser.parse_args().id
    for prediction in map(json.loads, sys.stdin):
        if prediction["id"] == id:
            print(describe(prediction), flush=True)
