"""Which method and path get which status."""

from types import SimpleNamespace

import httpx
import pytest

from rollout_svc.openai.app import App
from rollout_svc.openai.requests import ApiError


def backend(prefix):
    if prefix not in ("", "/episode"):
        raise ApiError(404, "no such prefix")
    return SimpleNamespace(name="org/m", generator=SimpleNamespace(spec=SimpleNamespace(vision=0)))


@pytest.mark.parametrize(
    ("method", "path", "key", "status"),
    [
        ("GET", "/health", "", 200),
        ("POST", "/health", "", 200),
        ("GET", "/health/", "", 401),
        ("GET", "/v1/nothing", "", 401),
        ("GET", "/v1/completions", "", 401),
        ("GET", "/v1/models", "key", 200),
        ("GET", "/v1/models/org/m", "key", 200),
        ("GET", "/episode/v1/models", "key", 200),
        ("GET", "/episode", "key", 404),
        ("GET", "/other/v1/models", "key", 404),
        ("GET", "/v1/models/other", "key", 404),
        ("GET", "/v1/models/", "key", 404),
        ("POST", "/v1/models", "key", 404),
        ("POST", "/v1/completions/", "key", 404),
        ("GET", "/v1/completions", "key", 405),
        ("POST", "/episode/v1/chat/completions", "key", 400),
    ],
)
async def test_a_route_answers_with_its_status(method, path, key, status):
    transport = httpx.ASGITransport(App(backend, "key", 1))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        response = await client.request(method, path, headers={"authorization": f"Bearer {key}"})
    assert response.status_code == status
    assert ("error" in response.json()) == (status != 200)
