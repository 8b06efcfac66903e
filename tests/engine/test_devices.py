"""A device like Apple's MPS, played by the meta device: it has no float64, and copies late."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from epviz import SingleAgentEpisode
from epviz.engine import leaves


class NoDoubles(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not kwargs.get("non_blocking"), "The source may be freed before it is read."
        result = function(*args, **kwargs)
        wide = torch.float64, torch.complex128
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype in wide:
            raise TypeError("This device has no float64.")
        return result


@pytest.fixture
def device():
    leaves._has_doubles.cache_clear()
    with NoDoubles():
        yield "meta"
    leaves._has_doubles.cache_clear()


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_floats_become_float32_where_there_is_no_float64(device, kind):
    episode = SingleAgentEpisode()
    episode.add_env_reset(kind(np.zeros(2)))
    for output in 1, 0.5:
        episode.add_env_step(kind(np.ones(2)), 1, 0.5, extra_model_outputs={"vf": kind(output)})
    episode.to(device)
    episode.add_env_step(np.ones(2), 1, 0.25, extra_model_outputs={"vf": 2.0})
    found = episode.get_observations(), episode.get_rewards(), episode.get_extra_model_outputs("vf")
    found += (episode.get_actions(slice(0, 5), fill=0.5),)
    assert {(tensor.device.type, tensor.dtype) for tensor in found} == {(device, torch.float32)}


def test_other_devices_keep_float64():
    episode = SingleAgentEpisode(observations=[np.zeros(2)]).to("cpu")
    assert episode.get_observations().dtype == torch.float64
