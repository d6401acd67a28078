"""Prints the demo's story, from what the worker said about the synthetic orders."""

from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Final

from rich.console import Console
from rich.text import Text

from stream_knn.cli.demo_orders import KM_A_DAY, STALL, STALLED, START, DemoMessage, Order, Shop
from stream_knn.engine import DriftEvent
from stream_knn.records.times import DAY

_BAR_WIDTH: Final = 10
_HIGH_RISK: Final = 0.5
_NEIGHBORS_SHOWN: Final = 3
_NOTES: Final = {
    0: "no history yet",
    STALL.start: f"{STALLED} stalls",
    STALL.stop: f"{STALLED} moves again",
}


class Story:
    def __init__(self, console: Console, shop: Shop) -> None:
        self._console, self._shop = console, shop

    def tell_day(self, day: int, predictions: Sequence[DemoMessage]) -> None:
        """One row of the table. `predictions` are those for the day's new orders."""
        if day == 0:
            self._heading("The mean risk of being late, for each day's new orders")
            names = "".join(f"{carrier:<{_BAR_WIDTH + 7}}" for carrier in KM_A_DAY)
            self._say(f"{'':8}{names}".rstrip())
        risks: dict[str, list[float]] = {}
        for prediction in predictions:
            if (risk := _risk(prediction)) is not None:
                carrier = self._shop.orders[prediction["id"]].created["carrier"]
                risks.setdefault(carrier, []).append(risk)
        bars = [_bar(fmean(risks[each]) if each in risks else None) for each in KM_A_DAY]
        note = _NOTES.get(day, "")
        self._say(Text("  ").join([Text(_spell(START + day * DAY)[:6]), *bars, Text(note)]))

    def tell_disruptions(self, events: Sequence[DriftEvent]) -> None:
        self._heading("Disruptions that the worker logged")
        for event in events:
            assert event.time is not None
            self._say(
                f"{_spell(event.time)}  {event.category or 'all'} orders leave {event.stage!r} "
                f"at {event.pace:.0%} of their usual pace"
            )

    def tell_order(self, predictions: Sequence[DemoMessage], alerts: Sequence[DemoMessage]) -> None:
        """The followed order's life, from all of its predictions and alerts."""
        order, due = self._shop.followed, _seconds(predictions[0]["targets"]["late"]["due_time"])
        self._heading(f"{_describe(order)}, due {_spell(due)}")
        self._say(f"{'':23}{'risk':<{_BAR_WIDTH + 7}}{'ETA':<14}alert")
        changes = {alert["revision"]: alert["change"] for alert in alerts}
        for prediction in predictions:
            eta, trigger = prediction["targets"]["late"]["eta"], prediction["trigger"]
            self._say(
                Text.assemble(
                    f"{_spell(_seconds(prediction['time']))}  ",
                    f"{'(timer)' if trigger == 'timer' else prediction['status']:<9}",
                    _bar(_risk(prediction)),
                    f"  {_spell(_seconds(eta['p50'])) if eta else '':<14}",
                    (changes.get(prediction["revision"], ""), "bold"),
                )
            )
        end = f"{_spell(order.delivered['time'])}  delivered"
        closed = "closed" if alerts and alerts[-1]["change"] == "closed" else ""
        self._say(Text.assemble(f"{end:<{_BAR_WIDTH + 44}}", (closed, "bold")))
        if warnings := [alert for alert in alerts if alert["change"] == "at_risk"]:
            lead = (due - _seconds(warnings[0]["time"])) / 3600
            self._say(f"Its at_risk alert is dated {lead:.0f} hours before its deadline.")

    def tell_neighbors(self, prediction: DemoMessage) -> None:
        self._heading(f"The nearest neighbors of {prediction['id']}, when it was created")
        neighbors = prediction["neighbors"]
        nearest = zip(
            neighbors["ids"], neighbors["distances"], neighbors["labels"]["late"], strict=True
        )
        for id, distance, late in list(nearest)[:_NEIGHBORS_SHOWN]:
            fate = {None: "still open", "0": "on time", "1": "late"}[late]
            self._say(f"{_describe(self._shop.orders[id])}: at distance {distance:.2f}, {fate}")

    def tell_strange(self, predictions: Sequence[DemoMessage]) -> None:
        self._heading("Orders unlike any before them")
        for prediction in predictions:
            flag = f"low support: {', '.join(prediction['reasons'])}"
            order = self._shop.orders[prediction["id"]]
            verdict = flag if prediction["low_support"] else "not flagged"
            self._say(Text.assemble(f"{_describe(order)}: ", (verdict, "yellow")))

    def _heading(self, text: str) -> None:
        self._say(Text(f"\n{text}", "bold"))

    def _say(self, line: str | Text) -> None:
        text = Text.assemble(line)
        text.rstrip()
        self._console.print(text, soft_wrap=True)


def _risk(prediction: DemoMessage) -> float | None:
    late = prediction["targets"]["late"]
    return None if late["value"] is None else float(late["probabilities"].get("1", 0))


def _bar(risk: float | None) -> Text:
    if risk is None:
        return Text(" " * (_BAR_WIDTH + 5))
    bar = f"{risk:>4.0%} {'#' * round(risk * _BAR_WIDTH):<{_BAR_WIDTH}}"
    return Text(bar, "red" if risk >= _HIGH_RISK else "green")


def _describe(order: Order) -> str:
    return "{id} ({distance_km} km, {weight_kg} kg, by {carrier})".format_map(order.created)


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _spell(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%b %d %H:%M}"
