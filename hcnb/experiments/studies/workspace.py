"""What a study's `measure` works with."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from hcnb import labels
from hcnb.experiments import mlp, muscle, pipeline
from hcnb.experiments.cache import stage
from hcnb.experiments.datasets import Images
from hcnb.experiments.readers import Parameters
from hcnb.experiments.settings import Settings
from hcnb.experiments.studies import coreset_rule
from hcnb.experiments.studies.table import Study
from hcnb.plumbing.files import Arrays

_SHARED_CODE = pipeline, mlp, muscle, coreset_rule, labels


class Workspace:
    """One run's settings and data, and a cache for its slow steps."""

    def __init__(
        self, study: Study, settings: Settings, data: pipeline.Source | None, params: Parameters
    ) -> None:
        self.study = study
        self.settings = settings
        self.params = params
        self.device = pipeline.pick_device(params.device)
        self.has_computed = False  # whether any step was missing from the cache
        self._data = data

    @property
    def data(self) -> Images:
        assert isinstance(self._data, Images), "a user's own study brings its own data"
        return self._data

    def cached(self, step: Callable[..., Any], *inputs: object) -> Any:
        """Returns `step(self, *inputs)`, which JSON must be able to hold."""

        def compute() -> Arrays:
            self.has_computed = True
            return {"json": np.array(json.dumps(step(self, *inputs)))}

        code = inspect.getmodule(step), *_SHARED_CODE
        data_digest = self._data._full_digest if self._data else None
        run = self.study.name, self.settings, data_digest, self.device.type
        snapshot = stage(self.params, "study", code, run, step.__name__, inputs)
        return json.loads(snapshot.load_or(compute)["json"].item())
