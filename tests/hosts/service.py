"""`examples/serve.py` on a local port. `make models` runs this file, as it downloads a model."""

import json
import random
import socket
import threading
import urllib.error
import urllib.request
from collections import Counter

import pytest
import torch
import uvicorn

from examples import serve

JUNK = [101.7, -1, 10**30, float("nan"), float("inf"), None, "7", "\ud800", [], [[1]], {}, 30522]
BODIES = [
    b"",
    b"{",
    b"null",
    b"[]",
    b"\xff\xfe",
    b"[" * 100_000,
    b'{"input_ids": ' + b"9" * 5000 + b"}",
]


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(serve.app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def post(url, body):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, None


def generated(rng):
    """A request, and whether it is good."""
    rows, length = rng.randint(1, 2), rng.randint(1, 4)
    request = {
        key: [
            [rng.choice([int, float])(rng.randrange(n)) for _ in range(length)] for _ in range(rows)
        ]
        for key, n in (("input_ids", 30522), ("attention_mask", 2))
    }
    key = rng.choice(list(request))
    faults = [
        lambda: request[key][-1].__setitem__(-1, rng.choice(JUNK)),
        lambda: request[key][-1].append(1),
        lambda: request.update({key: rng.choice(JUNK[:8])}),
        lambda: request.update({key: request[key] * 17}),
        lambda: request.update({x: [[1] * 513] for x in request}),
        lambda: request.update({"\ud800" * 999: 1}),
        lambda: request.pop(key),
    ]
    if is_good := rng.random() < 0.25:
        return request, is_good
    rng.choice(faults)()
    return request, is_good


def test_2000_requests(address):
    rng, answers = random.Random(0), Counter()
    for _ in range(2000):
        request, is_good = generated(rng)
        status, answer = post(f"{address}/predict", json.dumps(request).encode())
        answers[status] += 1
        assert status == (200 if is_good else 422), request
        if is_good:
            inputs = {key: torch.tensor(value).long() for key, value in request.items()}
            expected = serve.model(**inputs).logits
            torch.testing.assert_close(
                torch.tensor(answer["logits"]), expected, atol=1e-4, rtol=1e-4
            )
    print(answers)
    assert all(post(f"{address}/predict", body)[0] in (400, 422) for body in BODIES)


def test_the_openapi_page_has_the_schema(address):
    _, page = post(f"{address}/openapi.json", None)
    schema = page["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"][
        "schema"
    ]
    assert schema["properties"]["input_ids"]["items"]["items"]["maximum"] == 30521
