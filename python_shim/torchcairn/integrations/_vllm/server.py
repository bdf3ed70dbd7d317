"""Brings one server to a step, over HTTP."""

import contextlib
import http.client
import json
import time
import urllib.error
import urllib.request
import uuid
from typing import Any

import torchcairn as tc
from torchcairn._native.errors import from_native
from torchcairn._upstream.vllm_engines import ASK_ASLEEP, PARTLY_UPDATED, PREPARE

_ADVICE = (
    "Start it with VLLM_SERVER_DEV_MODE=1 and "
    """--weight-transfer-config '{"backend": "torchcairn"}'"""
)


class Server:
    """A server that is down raises OSError or HTTPException. A refusal is a CheckpointError."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout

    def bring_to(self, path: str, step: int, in_flight: str) -> None:
        update = {"path": path, "step": step, "ticket": uuid.uuid4().hex}
        if self._ask("is_paused")["is_paused"]:  # A trainer may have died in the last update.
            if any(self._ask("collective_rpc", {"method": ASK_ASLEEP})["results"]):
                raise tc.UnsupportedError("it is asleep. Wake it up first")
            self._resume_if_whole()
        self._prepare(update)
        try:
            self._ask(f"pause?mode={in_flight}&clear_cache=true", {})
            self._start_update()
            self._ask("update_weights", {"update_info": update})
            self._ask("finish_weight_update", {})
        except BaseException as error:
            with contextlib.suppress(OSError, http.client.HTTPException):
                self._resume_if_whole()
                if isinstance(error, OSError | http.client.HTTPException):  # Yet it is not down.
                    raise tc.StorageError(
                        f"its update broke off ({error}), and it may go on with the old step. "
                        "Publish again, with a longer timeout if its requests are long"
                    ) from None
            raise
        self._ask("resume", {})

    def _start_update(self) -> None:
        try:
            self._ask("start_weight_update", {})
        except tc.CheckpointError:  # Somebody has left one open.
            self._ask("finish_weight_update", {})
            self._ask("start_weight_update", {})

    def _prepare(self, update: dict[str, Any]) -> None:
        began = time.monotonic()
        while True:
            ranks = self._ask("collective_rpc", {"method": PREPARE, "kwargs": update})["results"]
            for rank, answer in enumerate(ranks):
                if answer["error"] is not None:
                    error = from_native(RuntimeError(answer["error"]))
                    raise type(error)(f"on rank {rank}: {error}")
            if all(it["done"] for it in ranks):
                return
            if (waited := time.monotonic() - began) > self._timeout:
                raise tc.StorageError(f"it has not read the step within {self._timeout} s")
            time.sleep(min(0.01 + waited / 20, 0.5))

    def _resume_if_whole(self) -> None:
        if self._ask("weight_info")["weight_version"] != PARTLY_UPDATED:
            self._ask("resume", {})

    def _ask(self, endpoint: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self._url}/{endpoint}", data, {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                text = error.read().decode(errors="replace")
            if error.code > 500:
                raise ConnectionError(f"{error} {text}") from None
            if error.code == 500:  # A server whose engine has died still answers for a while.
                urllib.request.urlopen(f"{self._url}/health", timeout=self._timeout).close()
            if error.code == 404 or PREPARE in text or ASK_ASLEEP in text:
                raise tc.UnsupportedError(f"it takes no such updates. {_ADVICE}") from None
            raise tc.CheckpointError(f"/{endpoint} has failed: {text}") from None
