"""The typed settings of a captured chunk."""

import dataclasses

import pytest

from epviz import MultiAgentEpisode, SingleAgentEpisode
from epviz.io.formats.capture import CaptureSettings, note_settings, settings_of


def test_a_chunk_that_was_not_captured_has_empty_settings():
    settings = settings_of(MultiAgentEpisode())
    assert settings == CaptureSettings()
    assert (settings.captured, settings.handed_on, settings.model_inputs) == (False, False, False)
    assert (settings.num_frames, settings.episode_lookback_horizon) == (1, None)


def test_settings_are_read_from_the_plain_dict():
    chunk = SingleAgentEpisode()
    stored = {"episode_lookback_horizon": 0, "num_frames": None, "from_a_later_version": 3}
    chunk.custom_data["epviz_capture"] = stored
    assert settings_of(chunk) == CaptureSettings(captured=True, episode_lookback_horizon=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings_of(chunk).num_frames = 4


def test_noted_settings_are_a_plain_copy():
    first, second = MultiAgentEpisode(), MultiAgentEpisode()
    note_settings(first, connectors=["Stack"], num_frames=None, num_learners=0)
    note_settings(second, first, num_learners=2)
    first.custom_data["epviz_capture"]["connectors"].clear()
    expected = {"connectors": ["Stack"], "num_frames": None, "num_learners": 2}
    assert second.custom_data == {"epviz_capture": expected}
