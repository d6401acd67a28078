"""Numbers the classes and the keys that events name, within fixed limits."""

import numpy as np

from stream_knn.batch import ASK, OUTCOME, SAMPLE, Array, Batch, Rejection
from stream_knn.engine.plan import MAX_CLASSES, Plan


class Names:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.keys: dict[str, int] = {}
        """Each key's model. Only a sample, or a query that will wait, begins a model."""
        targets = plan.config.targets
        self._targets = list(targets)
        self._open = [at for at, target in enumerate(targets.values()) if target.kind == "class"]
        self.codes: list[dict[str | None, float] | None] = [None] * len(targets)
        """For each target whose labels are text, the label that stands for each known class."""
        self.note_classes()

    def note_classes(self) -> None:
        """Call after the plan's classes have grown."""
        self._plan.note_classes()
        for at in self._open:
            classes = self._plan.classes[at] or {}
            self.codes[at] = {None: np.nan} | {name: float(code) for name, code in classes.items()}

    def admit(self, batch: Batch) -> list[Rejection]:
        """Number what is new, in order of appearance; return the rows that would pass a limit."""
        classes = self._plan.classes
        doubtful: list[Array] = []
        for at in self._open:
            column = batch.labels[at]
            if new := set(column.tolist()).difference(classes[at] or (), (None,)):
                labelled = (batch.roles == SAMPLE) | (batch.roles == OUTCOME)
                doubtful.append(labelled & np.fromiter(map(new.__contains__, column), bool))
        if batch.keys is not None and (new := set(batch.keys.tolist()).difference(self.keys)):
            doubtful.append(
                self._begins(batch.roles) & np.fromiter(map(new.__contains__, batch.keys), bool)
            )
        if not doubtful:
            return []
        before = list(self._plan.class_counts)
        rows = np.flatnonzero(np.any(doubtful, axis=0)).tolist()
        refused = [Rejection(row, cause) for row in rows if (cause := self._admit_row(batch, row))]
        if before != [None if each is None else len(each) for each in classes]:
            self.note_classes()
        return refused

    def _begins(self, roles: Array) -> Array:
        begins: Array = (roles == SAMPLE) | ((roles < ASK) & self._plan.config.joins)
        return begins

    def _admit_row(self, batch: Batch, row: int) -> str | None:
        config, role = self._plan.config, batch.roles[row]
        wanted: list[tuple[dict[str, int], str]] = []
        if batch.keys is not None and batch.keys[row] not in self.keys and self._begins(role):
            if len(self.keys) >= config.model.max_keys:
                return f"{config.fields.key}: a new key, past model.max_keys = {len(self.keys)}"
            wanted.append((self.keys, batch.keys[row]))
        for at in self._open if role in (SAMPLE, OUTCOME) else ():
            classes, label = self._plan.classes[at], batch.labels[at][row]
            if classes is not None and label is not None and label not in classes:
                if len(classes) >= MAX_CLASSES:
                    return f"{self._targets[at]}: a new class, past the limit of {MAX_CLASSES}"
                wanted.append((classes, label))
        for names, name in wanted:
            names[name] = len(names)
        return None
