"""Saving to and removing the paths that Lightning names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torchcairn as tc
from torchcairn._api.drafts import Draft, put_file
from torchcairn._api.library_runs import RUN_OPTIONS, LibraryRun, Step, is_sigterm_fatal
from torchcairn._api.series import save_file_again
from torchcairn._upstream.lightning_internals import plug_in_of
from torchcairn.integrations import _first_rank

_STOCK_SHARD_FILES = ("*.distcp", ".metadata", "meta.pt")
# Lightning's file can hold nothing but the checkpoint as it is.
_DIRECTORY_OPTIONS = ("assets", "store_as", "exclude", "safetensors")


def summary_of(checkpoint: Mapping[Any, Any]) -> dict[str, Any]:
    """`torchcairn ls` shows the step and the metrics."""
    summary: dict[str, Any] = {"entries": [str(name) for name in checkpoint], "metrics": {}}
    if isinstance(step := checkpoint.get("global_step"), int):
        summary["step"] = step
    callbacks = checkpoint.get("callbacks")
    for name, state in callbacks.items() if isinstance(callbacks, dict) else ():
        if isinstance(state, dict) and state.get("current_score") is not None:
            summary["metrics"][state["monitor"]] = float(state["current_score"])
            summary.setdefault("metric", state["monitor"])
            summary.setdefault("mode", "max" if "'mode': 'max'" in name else "min")
    return summary


class Saves:
    """One writer's saves, and the links and removals that have to wait for them."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self.run: LibraryRun | None = None  # During fit().
        self.found: Step | None = None  # While a step of the nodes is being loaded.
        self.may_defer = self.is_best = False  # For the save that a ModelCheckpoint is making.
        self.step: int | None = None  # Of that save, if it is for the nodes.
        self.promised: dict[str, bool] = {}  # Whether a path will exist when all is done.
        self.retired: list[str] = []
        self._last: tc.SaveHandle | None = None
        self._is_file, self._previous = True, ""
        self._paths: list[str] = []  # The paths that the last save writes.
        self._pickle = b""  # Of that save, if a ModelCheckpoint may ask for it again.
        self._aside: str | None = None
        self._links: list[tuple[str, str]] = []
        self._twins: tuple[int | None, list[str]] = None, []  # The paths of the nodes' last step.

    def __reduce__(self) -> tuple[Any, ...]:
        return Saves, (self.options,)  # Spawned ranks get their strategy by pickle.

    @property
    def is_for_files(self) -> bool:
        return not any(self.options.get(it) for it in _DIRECTORY_OPTIONS)

    @property
    def has_nodes(self) -> bool:
        return self.run is not None and "node_directory" in self.options

    def open_run(self, directory: str, *, is_resuming: bool, local: bool) -> LibraryRun:
        options = {
            "take_over": _STOCK_SHARD_FILES,
            "save_on_sigterm": is_sigterm_fatal(),
            **self.options,
        }
        if "node_directory" in options and not self.is_for_files:
            raise tc.InvalidArgumentError(f"node_directory excludes each of {_DIRECTORY_OPTIONS}")
        options["overwrite"] = options.get("overwrite", False) and not is_resuming
        self.run = LibraryRun(directory, "", "", options | {"local": local})
        return self.run

    def start(self, path: str, draft: Draft, *, is_file: bool, local: bool) -> None:
        pickle = (
            draft.files[0].pickle if draft.files and self.may_defer and self.step is None else b""
        )
        # With save_last=True, Lightning saves twice in a row. The pickle has its loops' counters.
        if pickle and pickle == self._pickle and self._last and path not in self._paths:
            self._repeat(path, self._last)
            return
        self.settle()
        self.promised[path], self._paths, self._is_file, self._pickle = (
            True,
            [path],
            is_file,
            pickle,
        )
        self.retired = [it for it in self.retired if it != path]
        if self.run is None or self.step is None:
            others = (*RUN_OPTIONS, "background")
            options = {name: it for name, it in self.options.items() if name not in others}
            usual = {"local": local, "take_over": _STOCK_SHARD_FILES}
            previous, self._previous = self._previous, path
            is_reused = self.options.get("reuse") and not is_file
            self._last = draft.save(
                path, usual | options, is_file=is_file, reuse=previous if is_reused else None
            )
            if self.run is not None:
                self.run.add_cost(draft.metadata.get("step", 0), self._last)
        else:
            names = [os.path.relpath(it, self.run.path_given) for it in (path, *self.retired)]
            retired = [it for it in names[1:] if not it.startswith("..")]
            draft.metadata |= {"name": names[0], "retired": self.retired, "is_file": is_file}
            self._last = self.run.write(
                self.step,
                draft,
                name=names[0],
                is_file=is_file,
                is_best=self.is_best,
                retired=retired,
            )
            self._twins = (
                self.step,
                [*(self._twins[1] if self._twins[0] == self.step else ()), path],
            )
        if self._aside:
            self.remove(self._aside)
        self._aside = None
        if self._last is not None:
            _first_rank.track(self._last)
        if not self.options.get("background", self.may_defer):
            self.wait() if self.run is None else self.settle()

    def _repeat(self, path: str, save: tc.SaveHandle) -> None:
        save_file_again(self._paths[0], path, after=save)
        _first_rank.track(save)
        self.promised[path] = True
        self._paths.append(path)
        self.retired = [it for it in self.retired if it != path]

    def make_way_for_directory(self, path: str) -> None:
        """A file of that name waits aside until the save has committed."""
        self.settle()
        if Path(path).is_symlink():
            Path(path).unlink()
        elif Path(path).is_file():
            mode = Path(path).stat().st_mode
            self._aside = str(Path(path).replace(f"{path}.replaced"))
            Path(path).mkdir(mode=0o700 | (mode & 0o044) | (mode & 0o044) >> 2)

    def link(self, target: str, link: str) -> None:
        self._links.append((target, link))

    def remove(self, path: str) -> None:
        self.promised[path] = False
        self.retired.append(path)
        if self.run is None:  # Nobody will ask again.
            self._tidy_up()

    def poll(self) -> None:
        if (self._links or self.retired) and (self._last is None or self._last.done()):
            self.settle()

    def wait_for(self, path: str) -> None:
        is_unfinished = path in self._paths or any(path == link for _, link in self._links)
        if is_unfinished and not (self.may_defer or self.has_nodes):
            self.settle()

    def settle(self) -> None:
        """Waits for the last save to commit, on the nodes if that is where it goes."""
        last, self._last = self._last, None
        try:
            if last is not None and not (self.has_nodes and last._succeeds()):
                (self.run if self.run and self.has_nodes else last).wait()
                last.wait()
        except tc.CheckpointError:
            self._links, self.retired = [], []
            raise
        self._last = last
        self._tidy_up()

    def wait(self) -> None:
        """Waits for the last save, and for the copies, links and removals that follow it."""
        self.settle()
        last, self._last = self._last, None
        if last is not None:
            last.wait()
        if self.run is not None:
            self.run.wait()
        self._make_links()

    def close(self) -> None:
        run, paths = self.run, [it for it in self._twins[1] if self.promised.get(it)]
        try:
            self.wait()
        finally:
            self.run, self.promised, self._twins = None, {}, (None, [])
            if run is not None:
                run.close()
        # Only the last of a step's saves has been copied from the nodes.
        for path in paths[:-1] if run is not None and run._members.rank == 0 else ():
            if tc.standing(path) == "absent" and tc.standing(paths[-1]) == "committed":
                (put_file if self._is_file else tc.copy)(paths[-1], path)
        if not paths or tc.standing(paths[-1]) == "committed":
            self.wait()

    def _make_links(self) -> None:
        for target, link in list(self._links):
            if Path(target).exists():
                self._links = self._links[self._links.index((target, link)) + 1 :]
                if Path(link).is_dir() and not Path(link).is_symlink():
                    tc.remove(link, everything=True)
                draft = Path(link).with_name(".torchcairn-link")
                draft.unlink(missing_ok=True)
                try:
                    draft.symlink_to(os.path.relpath(target, draft.parent))
                except OSError:
                    put_file(target, draft)
                draft.replace(link)

    def _tidy_up(self) -> None:
        self._make_links()
        while self.retired and not self.has_nodes:  # Nodes remove them as they persist a step.
            tc.remove(self.retired.pop(0), after=self._last, everything=True)
            if self._last is not None:
                _first_rank.track(self._last)


def saves_of(strategy: Any) -> Saves | None:
    owners = (strategy, plug_in_of(strategy))
    found = (getattr(it, "_saves", None) for it in owners)
    return next((it for it in found if isinstance(it, Saves)), None)
