"""Feeds vLLM's servers from a run. docs/guides/vllm.md explains it. A trainer needs no vLLM."""

import concurrent.futures
import http.client
import json
import logging
import math
import operator
import os
import time
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torchcairn as tc
from _torchcairn_vllm import register
from torchcairn._native import classes, errors
from torchcairn._native.calls import run
from torchcairn.integrations._vllm.server import Server

__all__ = ["Published", "publish", "register"]

logger = logging.getLogger("torchcairn")
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Published:
    """What publish() returns."""

    step: int
    updated: list[str]
    """The servers that answer with this step now."""
    down: dict[str, str]
    """Those that could not be reached, each with the reason."""


def publish(
    manager: tc.Manager,
    step: int,
    servers: str | Iterable[str],
    *,
    path: str | os.PathLike[str] | None = None,
    in_flight: Literal["keep", "wait", "abort"] = "keep",
    timeout: float = 300,
) -> Published:
    """Saves `step`, and brings the servers at these URLs to it. It is collective if the manager is.

    If a server refuses the step, its error is raised once all others are done. If all are down, it
    tries for `timeout` seconds, and then raises StorageError. `path` is the run as the servers see
    it. `in_flight` says what becomes of requests that are under way.
    """
    number, urls = operator.index(step), _urls_in(servers)
    if in_flight not in ("keep", "wait", "abort"):
        raise tc.InvalidArgumentError(f"in_flight is 'keep', 'wait' or 'abort', not {in_flight!r}")
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise tc.InvalidArgumentError(f"timeout takes seconds above 0, not {timeout!r}")
    if manager.directory is None:
        raise tc.InvalidArgumentError(
            "the manager has no directory, so no server can read its steps"
        )
    run_path = os.fspath(path or manager.directory)
    manager.save(number, force=True)
    manager.wait()

    def bring(url: str) -> tuple[str, str]:
        try:
            Server(url, timeout).bring_to(run_path, number, in_flight)
        except tc.CheckpointError as error:
            return "refused", errors.to_native(error)
        except (OSError, http.client.HTTPException) as error:
            if url not in outcomes:
                logger.warning("%s is down, and has not got step %d: %s", url, number, error)
            return "down", str(error)
        except (ValueError, LookupError, TypeError) as error:
            return "refused", errors.to_native(tc.UnsupportedError(f"it is not vLLM ({error!r})"))
        return "updated", ""

    outcomes: dict[str, tuple[str, str]] = {}
    if manager._members.group is None or manager._members.rank == 0:
        deadline = time.monotonic() + timeout
        with concurrent.futures.ThreadPoolExecutor(len(urls) or 1) as pool:
            while True:  # A server that is starting may have read an older step already.
                outcomes = dict(zip(urls, pool.map(bring, urls), strict=True))
                if {kind for kind, _ in outcomes.values()} != {
                    "down"
                } or time.monotonic() > deadline:
                    break
                time.sleep(_RETRY_SECONDS)
    text = run(
        classes.Process.from_first, manager._members.group, json.dumps(outcomes), 5 * timeout
    )
    return _published(number, json.loads(text))


def _urls_in(servers: str | Iterable[str]) -> list[str]:
    urls = list(dict.fromkeys([servers] if isinstance(servers, str) else servers))
    for url in urls:
        if not _is_url(url):
            raise tc.InvalidArgumentError(f"a server is like 'http://127.0.0.1:8000', not {url!r}")
    return urls


def _is_url(text: object) -> bool:
    try:
        parts = urllib.parse.urlsplit(text if isinstance(text, str) else "")
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _published(step: int, outcomes: dict[str, list[str]]) -> Published:
    def texts_of(kind: str) -> dict[str, str]:
        return {url: text for url, (outcome, text) in outcomes.items() if outcome == kind}

    if refused := texts_of("refused"):
        url, text = next(iter(refused.items()))
        error = errors.from_native(RuntimeError(text))
        others = f" and {len(refused) - 1} more" * (len(refused) > 1)
        raise type(error)(f"{url}{others} did not take step {step}: {error}")
    updated, down = list(texts_of("updated")), texts_of("down")
    if down and not updated:
        raise tc.StorageError(
            f"step {step} is saved, but no server has it, since all are down: {down}. Check the "
            "URLs, or pass a longer timeout for a server that is starting"
        )
    return Published(step, updated, down)
