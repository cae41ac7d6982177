"""The option `--model` of `multikv check`."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.suite.catalogue import own_model
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result, Run
from multikv_contract import BadInput
from multikv_models.own.config import read_model

_INTERPRETER = ("--backend", "optimized:interpreter")


@dataclass(frozen=True)
class ModelFile:
    file: Path
    config: str

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        """Refuses what it can before torch is imported."""
        file = path / "config.json" if path.is_dir() else path
        try:
            return cls(file, read_model(file))
        except BadInput as error:
            raise error.in_file(str(file)) from None

    def prepare(self, settings: Settings) -> Settings:
        """Builds the miniature, so that a family that cannot judge a backend is refused at once."""
        if _INTERPRETER in settings.backends:
            load_candidate(_INTERPRETER)  # it sets Triton's mode, before transformers imports it
        try:
            own_model(self.config)
        except BadInput as error:
            raise error.in_file(str(self.file)) from None
        return replace(settings, model=self.config)

    def annotate(self, run: Run) -> Run:
        model, notes = own_model(self.config), list(run.notes)
        if model is None:
            notes.append("this family has miniatures of its own, which stand in for the config")
        elif model.stepwise:
            notes.append("transformers continues this model rightly only one token at a time")
        results = [self._replayable(result) for result in run.results]
        return replace(run, results=results, notes=notes)

    def _replayable(self, result: Result) -> Result:
        """A golden file replays a failure alone, but the name of a check needs its model."""
        if not result.again or result.reproducer is not None:
            return result
        return replace(result, again=f"{result.again} {shlex.join(['--model', str(self.file)])}")
