"""`select`, `exclude` and `rename` on their way to C++, which asks back about the functions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchcairn._native import classes, wire
from torchcairn._native.calls import call, while_waiting
from torchcairn._native.errors import CheckpointError, InvalidArgumentError

KeyTest = Callable[[str], object]
Select = str | Iterable[str] | KeyTest | None
Rename = Mapping[str, str] | Callable[[str], str] | None
Exclusions = list[str | KeyTest]


def listed(keys: Select | Exclusions) -> Any:
    """What is no collection of keys is left for the check of its type."""
    if isinstance(keys, str) or callable(keys):
        return [keys]
    return list(keys) if isinstance(keys, Iterable) else keys


def prefixes_in(keys: Select | Exclusions) -> list[str]:
    return [it for it in listed(keys) or () if not callable(it)]


@contextlib.contextmanager
def choosing(
    select: Select = None,
    exclude: Select | Exclusions = None,
    rename: Rename = None,
    *,
    has_patterns: bool = False,
) -> Iterator[classes.KeyArguments]:
    """The tasks that take the result have to run inside this context."""
    functions: dict[str, Callable[[str], Any]] = {}
    excluded = listed(exclude)
    if callable(test := select):
        functions["select"], select = lambda key: bool(test(key)), None
    if isinstance(excluded, list) and (tests := list(filter(callable, excluded))):
        functions["exclude"] = lambda key: any(it(key) for it in tests)
        excluded = prefixes_in(excluded)
    if callable(renaming := rename):
        functions["rename"], rename = lambda key: _new_key(renaming, key), None
    native = call(
        classes.KeyArguments,
        select=listed(select),
        exclude=excluded,
        rename=rename,  # type: ignore[arg-type]
        functions=list(functions),
        has_patterns=has_patterns,
    )

    failures: list[Exception] = []

    def answer() -> None:
        if (question := native.take_question()) is None:
            return
        name, keys = wire.decode(question)
        answers: object
        try:
            answers = [*map(functions[name], keys)]
        except Exception as error:  # noqa: BLE001 - The task tells the other ranks first.
            failures.append(error)
            answers = repr(error)
        call(native.answer, wire.encode_unchecked(answers))

    try:
        with while_waiting(answer, 0.002) if functions else contextlib.nullcontext():
            yield native
    except CheckpointError:
        if not failures:
            raise
    if failures:
        raise failures[0]


def _new_key(rename: Callable[[str], object], key: str) -> str:
    if not isinstance(new := rename(key), str):
        raise InvalidArgumentError(
            f"rename has to return a key, but gives {new!r} for {key!r}. To leave a key out, use "
            "exclude"
        )
    return str(new)
