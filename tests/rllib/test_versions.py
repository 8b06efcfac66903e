"""What cannot work with an old Ray is refused at the call."""

from pathlib import Path

import pytest
import ray
from ray.rllib.algorithms.ppo import PPOConfig

import epviz
from epviz.rllib.versions import OLDEST
from tests.engine.support import scenario

CALLS = {
    "capture": lambda: epviz.rllib.capture(PPOConfig(), "run"),
    "to_rllib": lambda: epviz.to_rllib(scenario("turns")),
    "what_if": lambda: epviz.rllib.what_if(scenario("turns"), fragment_length=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_old_ray_is_refused_and_the_manual_names_the_oldest(monkeypatch, name):
    major, minor = OLDEST[name]
    monkeypatch.setattr(ray, "__version__", f"{major}.{minor - 1}.9")
    with pytest.raises(ImportError, match=f"{name} needs Ray {major}.{minor} or later, but 2"):
        CALLS[name]()
    for version in (f"{major}.{minor}.0", "2.100.0rc1", "3.0.0.dev0"):
        monkeypatch.setattr(ray, "__version__", version)
        CALLS[name]()
    manual = (Path(epviz.__file__).parents[1] / "docs" / "rllib.md").read_text()
    assert f"| `{name}` | {major}.{minor} |" in manual
