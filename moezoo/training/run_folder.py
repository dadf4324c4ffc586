"""A run's folder: its recipe, its metrics and its result. The first rank writes it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from moezoo.console import is_first_rank
from moezoo.errors import OutputError
from moezoo.recipe import OutputSettings, Recipe, to_toml
from moezoo.weights.capacity import check_disk
from moezoo.weights.folder import check_writable
from moezoo.weights.shards import on_first_rank


class RunFolder:
    """Checked at the start, and made only when training is about to begin: a run that is refused leaves nothing."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.path = on_first_rank(self._choose)

    def check_room(self, result_bytes: int) -> None:
        on_first_rank(lambda: check_disk(result_bytes, self.path, "The result", "Choose another --output."))

    def create(self, chosen: Mapping[str, Any], paths: list[str]) -> None:
        self.path = on_first_rank(lambda: self._create(chosen, paths))

    def log(self, line: Mapping[str, Any]) -> None:
        if is_first_rank():
            with self._writing(), (self.path / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)

    def _choose(self) -> Path:
        if self._recipe.output.dir:
            path = Path(self._recipe.output.dir).expanduser()
        else:
            stem = f"{Path(self._recipe.model.name or '').name}-{datetime.now():%Y%m%d-%H%M%S}"
            paths = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in count(1))
            path = next(path for path in paths if not path.exists())
        check_writable(path)
        if path.exists() and any(path.iterdir()):
            raise _in_use(path)
        return path

    def _create(self, chosen: Mapping[str, Any], paths: list[str]) -> Path:
        self.path = self._choose()  # again, as loading takes long enough for another run to start
        recipe = self._recipe.model_copy(update={"output": OutputSettings(dir=str(self.path))})
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "recipe.toml").open("x", encoding="utf-8") as file:
                file.write(f"# Ran with {' and '.join(paths)}.\n\n{to_toml(recipe, chosen)}")
        return self.path

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise _in_use(self.path) from None
        except OSError as error:
            raise OutputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output.") from error


def _in_use(path: Path) -> OutputError:
    return OutputError(f"{path} is in use: it already holds files. Choose a new or empty folder with --output.")
