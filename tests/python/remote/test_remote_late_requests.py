"""S3 behind a gateway that delays, repeats and loses requests, on servers of every temper."""

import collections
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchcairn as tc
from gateway import Reply, Request, error
from helpers import assert_same, weights


def refusing_with(reply):
    return lambda request: reply if request.is_conditional else request.forward()


# What a server does with a condition.
SERVERS = {
    "honours": Request.forward,
    "ignores": lambda request: request.unconditional().forward(),
    "lacks": refusing_with(error(501, "NotImplemented")),
    "botches": refusing_with(error(412, "PreconditionFailed")),
}


def number(value):
    return {"w": torch.full([9], float(value))}


@pytest.mark.parametrize("server_kind", SERVERS)
@pytest.mark.parametrize("late", ["data", "the rest"])
def test_no_request_of_earlier_saves_undoes_the_last_by_coming_again(
    gateway, url, server_kind, late
):
    forward, earlier = SERVERS[server_kind], []
    gateway.rule = lambda request: earlier.append(request) or forward(request)
    tc.save(url, number(1))
    tc.save(url, number(2))
    gateway.rule = forward
    tc.save(url, number(3))
    for request in earlier:
        if request.changes and request.key.endswith(".safetensors") == (late == "data"):
            forward(request)
            assert_same(tc.load(url), number(3))
    tc.save(url, number(4))
    assert_same(tc.load(url), number(4))


@pytest.mark.parametrize("server_kind", ["honours", "ignores"])
def test_a_whole_save_that_comes_again_is_never_taken_for_the_last(gateway, url, server_kind):
    forward, earlier = SERVERS[server_kind], []
    gateway.rule = lambda request: earlier.append(request) or forward(request)
    tc.save(url, number(1))
    gateway.rule = forward
    tc.save(url, number(2))
    markers = [it for it in gateway.requests if it.method == "PUT" and it.key.endswith(".pending")]
    time.sleep(1)  # The store's times, in seconds, have to tell the marker from the first.
    for request in [*earlier, markers[-1]]:
        forward(request)
    if server_kind == "honours":
        assert_same(tc.load(url), number(2))
        return
    with pytest.raises(tc.ConflictError, match="two whole saves"):
        tc.load(url)

    def years_later(request):
        reply = forward(request)
        reply.body = re.sub(rb"(manifest.pb</Key><LastModified>)\d+", rb"\g<1>2090", reply.body)
        return reply

    gateway.rule = years_later  # Then somebody has put a backup there.
    assert_same(tc.load(url), number(1))
    gateway.rule = forward
    tc.save(url, number(3))
    assert_same(tc.load(url), number(3))


def test_with_conditions_a_late_commit_does_not_even_change_the_manifest(
    gateway, server, prefix, url
):
    held = []

    def time_out_once(request):
        if request.method == "PUT" and request.key.endswith("manifest.pb") and not held:
            held.append(request)
            return Reply(504)
        return request.forward()

    gateway.rule = time_out_once
    tc.save(url, number(1))
    tc.save(url, number(2))
    before = server.request("GET", f"{prefix}/manifest.pb")
    assert held[0].forward().status == 412
    assert server.request("GET", f"{prefix}/manifest.pb") == before


def test_weights_at_the_top_that_came_late_are_found_and_made_again(gateway, url):
    forward, earlier = SERVERS["ignores"], []

    def upload_everything(request):  # A late copy would find its original gone.
        earlier.append(request)
        is_copy = "x-amz-copy-source" in request.headers
        return error(501, "NotImplemented") if is_copy else forward(request)

    gateway.rule = upload_everything
    for value in (1, 2):
        tc.save(url, number(value), safetensors={"model.safetensors": ""})
    forward(next(it for it in earlier if it.body and it.key.endswith("/model.safetensors")))
    with pytest.raises(tc.CorruptionError, match=r"model.safetensors.*expose\(\)"):
        tc.verify(url)
    tc.expose(url)
    tc.verify(url)
    assert_same(tc.load(f"{url}/model.safetensors"), number(2))


def test_a_late_deletion_spares_the_step_that_was_saved_again(gateway, url):
    state, deletions = number(0), []

    def remember(request):
        if b"/2/manifest.pb" in request.body or (
            request.method == "DELETE" and request.key.endswith("/2/manifest.pb")
        ):
            deletions.append(request)
        return request.forward()

    gateway.rule = remember
    with tc.Manager(url, state, keep_last=1, keep_period=10, background=False) as manager:
        for step in (0, 2, 3):
            manager.save(step)
        manager.restore(0)
        state["w"].fill_(22)
        manager.save(2)
    assert deletions[0].forward().status == 200
    state["w"].zero_()
    assert tc.Manager(url, state).restore() == 2
    assert_same(state, number(22))
    assert_same(tc.load(f"{url}/2"), number(22))


@pytest.mark.parametrize("server_kind", ["honours", "ignores"])
def test_the_first_reply_to_every_request_is_lost(gateway, server, prefix, url, server_kind):
    answered = set()

    def lose_once(request):
        reply = SERVERS[server_kind](request)
        name = request.method, request.target, hash(request.body)
        return reply if name in answered else answered.add(name)

    gateway.rule = lose_once
    for seed in (0, 1):
        tc.save(url, weights(12, seed=seed), threads=1)
    assert_same(tc.load(url), weights(12, seed=1))
    assert len(server.keys(prefix)) == 3


@pytest.mark.parametrize("server_kind", ["honours", "ignores"])
def test_of_two_conversions_at_once_one_has_the_destination(gateway, url, tmp_path, server_kind):
    together = threading.Barrier(2)

    def claim_together(request):
        if request.method == "PUT" and "claim" in request.key:
            reply = SERVERS[server_kind](request)
            together.wait(60)
            return reply
        return SERVERS[server_kind](request)

    def convert(value):
        try:
            tc.convert(tmp_path / str(value), url, "safetensors", shard_size=40)
        except (tc.ConflictError, tc.AlreadyExistsError):
            return None
        return value

    models = {value: {name: number(value)["w"] for name in "ab"} for value in (1, 2)}
    for value, model in models.items():
        tc.save(tmp_path / str(value), model)
    gateway.rule = claim_together
    with ThreadPoolExecutor(2) as pool:
        [winner] = filter(None, pool.map(convert, models))
    assert_same(tc.load(url), models[winner])


class Chaos:
    """Of the puts to one directory only one comes late: more would be the checkpoint again."""

    def __init__(self, seed, forward):
        self.random, self.forward = random.Random(seed), forward
        self.lock, self.late, self.lagged = threading.Lock(), [], set()
        self.faults = collections.Counter()

    def __call__(self, request):
        with self.lock:
            fault = self.choose(request)
            due = [it for it in self.late if self.random.random() < 0.03]
            self.late = [it for it in self.late if not any(it is other for other in due)]
            self.late += [request] * (fault in {"late", "twice"})
        for other in due:
            self.forward(other)
        refusals = {"late": Reply(504), "busy": error(503, "SlowDown"), "cut": None}
        if fault in refusals:
            return refusals[fault]
        reply = self.forward(request)
        return None if fault == "lost reply" else reply

    def choose(self, request):
        if self.random.random() > 0.2:
            return None
        faults = ["busy", "cut", "lost reply"]
        place = request.key.rpartition("/")[0]
        if request.changes and (request.method != "PUT" or place not in self.lagged):
            faults += ["late", "twice"] * 3
        self.faults[fault := self.random.choice(faults)] += 1
        if fault in {"late", "twice"} and request.method == "PUT":
            self.lagged.add(place)
        return fault


@pytest.mark.parametrize("server_kind", ["honours", "ignores"])
def test_random_faults_lose_no_acknowledged_step(gateway, url, monkeypatch, server_kind):
    """TORCHCAIRN_FAULTS sets how many, and -s shows their kinds."""
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    gateway.rule = chaos = Chaos(7, SERVERS[server_kind])
    choices, values, losses, count = random.Random(7), {}, {}, 0
    while chaos.faults.total() < int(os.environ.get("TORCHCAIRN_FAULTS", "100")):
        chaos.lagged.clear()
        state, step = number(0), max(values, default=None)
        with tc.Manager(url, state, keep_last=2, keep_best=1, metric="loss") as manager:
            assert manager.restore() == step
            assert_same(state, number(values.get(step, 0)))
            assert manager.best_step() == min(losses, key=losses.get, default=None)
            if step and choices.random() < 0.4:
                step = manager.restore(min(manager.steps()))
                assert_same(state, number(values[step]))
                values = {it: value for it, value in values.items() if it <= step}
                losses = {it: loss for it, loss in losses.items() if it <= step}
            for later in range((step or 0) + 1, (step or 0) + 4):
                state["w"].fill_(count := count + 1)
                assert manager.save(later)
                manager.save(later, metrics={"loss": (loss := choices.random() - count / 4)})
                values[later], losses[later] = count, loss
            manager.wait()
            losses = {it: losses[it] for it in manager.steps()}
    print(f"{count} steps, {dict(chaos.faults)}")
    assert len(chaos.faults) == 5


def test_one_write_a_second_to_a_key_is_enough(gateway, server, prefix, url):
    written, refusals = {}, []

    def limit(request):
        if request.method == "PUT" and time.monotonic() < written.get(request.key, 0) + 1:
            refusals.append(request.key)
            return error(429, "TooManyRequests")
        reply = request.forward()
        if request.method == "PUT" and reply.status == 200:
            written[request.key] = time.monotonic()
        return reply

    written[f"{prefix}/1/manifest.pb"] = time.monotonic() + 0.5
    gateway.rule = limit
    with tc.Manager(url, number(1), keep_last=1, assets=dict.fromkeys("abcdef", b"x")) as manager:
        manager.save(1)
        manager.save(2)
        manager.save(2, metrics={"loss": 1})
    assert refusals
    assert all(key.startswith(f"{prefix}/2/") for key in server.keys(prefix))
