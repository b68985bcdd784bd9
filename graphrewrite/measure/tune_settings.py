"""Searches for the server's settings under which a model is fastest."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from graphrewrite import progress
from graphrewrite.errors import Error
from graphrewrite.measure import turns
from graphrewrite.measure.server_settings import ServerWorker, Settings, variations
from graphrewrite.measure.tune_results import Outcome, ServerTrial
from graphrewrite.measure.tune_search import CONFIRMATION_TURNS, SEARCH_TURNS
from graphrewrite.measure.turns import Contender, TooSlow
from graphrewrite.runtime.worker import timing

_CONFIRMATION_SECONDS = 3.0


class SettingsSearch(contextlib.ExitStack):
    """Its worker processes end with the `with` block."""

    def __init__(self, model: Contender, original: Contender, chosen: ServerTrial) -> None:
        """`chosen` has the model's figures under the default settings, and the flags it needs."""
        super().__init__()
        self._model, self._original, self._needed_flags = model, original, chosen.flags
        self._default = Settings(onednn=model.worker.ask(timing.uses_onednn))
        self._best, self._holder = self._default, model
        self.trials = {self._default: replace(chosen, environment=self._default.environment)}

    def explore(self, deadline: float, start_limit: float, setup_seconds: float) -> None:
        def untried() -> Iterator[Settings]:
            return (each for each in variations(self._best) if each not in self.trials)

        while (settings := next(untried(), None)) and time.monotonic() < deadline:
            progress.report(f"Trying {settings}")
            worker = self.enter_context(contextlib.closing(ServerWorker(settings)))
            ours = loser = replace(self._model, worker=worker)
            try:
                ours.screen(self.trials[self._best].latency_seconds, start_limit, setup_seconds)
                if self._beats(settings, ours, self._holder, SEARCH_TURNS, deadline):
                    self._best, self._holder, loser = settings, ours, self._holder
            except Error as error:
                self._record(
                    settings, "too_slow" if isinstance(error, TooSlow) else "failed", error
                )
            if loser is not self._model:
                loser.worker.close()
        for settings in untried():
            self._record(settings, "out_of_time")

    def choose(self, verify: Callable[[], str | None]) -> ServerTrial:
        """The best settings if they win again and the model is right under them, or the default."""
        best, ours, default = self._best, self._holder, self.trials[self._default]
        if not isinstance(ours.worker, ServerWorker):
            return default
        progress.report(f"Confirming {best}")
        end = time.monotonic() + _CONFIRMATION_SECONDS
        try:
            if not self._beats(best, ours, self._model, CONFIRMATION_TURNS, end):
                self.trials[best] = replace(self.trials[best], reason="no gain beyond the noise")
            elif problem := ours.worker.run_as_shared(verify):
                self._record(best, "not_verified", problem)
            else:
                return self.trials[best]
        except Error as error:
            self._record(best, "failed", error)
        return default

    def _beats(
        self, settings: Settings, ours: Contender, theirs: Contender, count: int, deadline: float
    ) -> bool:
        latencies = turns.race(ours, theirs, self._original, turns=count, deadline=deadline)
        self._record(settings, "measured")
        self.trials[settings] = replace(
            self.trials[settings],
            latency_seconds=turns.medians(latencies[ours]),
            speedups=turns.speedups(latencies[ours], over=latencies[self._original]),
        )
        return turns.is_faster(latencies[ours], than=latencies[theirs])

    def _record(self, settings: Settings, outcome: Outcome, reason: object = "") -> None:
        self.trials[settings] = ServerTrial(
            environment=settings.environment,
            flags=(*self._needed_flags, *settings.flags),
            outcome=outcome,
            reason=str(reason),
        )
