"""Views beside RLlib's `AgentCollector`, and RLlib's own policies as views."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.view_requirement import ViewRequirement as Theirs

import epviz
from tests.rllib.oracles import NeverMerges, collect, ours, over_time, usual_views
from tests.scripts import plain, play, single_agent_scripts
from tests.views.support import single

shifts = st.one_of(
    st.integers(-4, 2),
    st.lists(st.integers(-4, 2), min_size=2, max_size=3),
    st.sampled_from(["-3:0", "-2:-1", "-4:0:2", "-5:0:2", "1:2"]),
)
views = st.tuples(st.sampled_from(["obs", "actions", "rewards"]), shifts, st.integers(1, 3))


@settings(max_examples=80)
@given(single_agent_scripts(min_steps=1), st.lists(views, min_size=1, max_size=3))
def test_views_match_the_collector(script, drawn):
    """When acting, only on observations: RLlib's step columns are stale there."""
    episode, mine = play(script, epviz.SingleAgentEpisode), {}
    for index, (column, shift, every) in enumerate(drawn):
        acts = column == "obs" and max(Theirs(shift=shift).shift_arr) <= 0
        mine[f"v{index}"] = Theirs(column, None, shift, None, every, acts)
    all_views = usual_views(**mine)
    if script.vector_actions:
        all_views["prev_actions"].space = all_views["actions"].space = gym.spaces.Box(0, 1, (2,))
    (acting, batch), (their_acting, their_batch) = (
        ours(episode, all_views),
        collect(episode, all_views),
    )
    assert batch.keys() == their_batch.keys() | episode.extra_model_outputs.keys()
    for key in their_batch.keys() - {"eps_id", "unroll_id"}:
        assert plain(batch[key]) == plain(their_batch[key]), key
    for inputs, their_inputs in zip(acting, their_acting, strict=True):
        assert inputs.keys() == their_inputs.keys()
        for key in inputs.keys() & {"obs", *mine}:
            assert plain(inputs[key]) == plain(their_inputs[key]), key


def test_previous_actions_and_rewards_match_with_the_usual_views():
    (acting, _), (theirs, _) = ours(single(), usual_views()), collect(single(), usual_views())
    for key in ("prev_actions", "prev_rewards"):
        assert over_time(acting, key) == over_time(theirs, key) == [0, 1, 2, 3]


def test_states_match_the_collector():
    episode = single(range(6), outputs=lambda t: {"state_out_0": np.float32([t])}, done=True)
    initial = np.float32([-1])
    all_views = usual_views(
        state_in_0=Theirs("state_out_0", initial, -1, batch_repeat_value=2),
        state_out_0=Theirs(space=initial, used_for_compute_actions=False),
    )
    options = {"max_seq_len": 2, "is_policy_recurrent": True, "intial_states": [initial]}
    acting, batch = ours(episode, all_views, max_seq_len=2)
    their_acting, theirs = collect(episode, all_views, **options)
    assert over_time(acting, "state_in_0") == over_time(their_acting, "state_in_0")
    assert plain(batch["state_in_0"]) == plain(theirs["state_in_0"]) == [[-1], [2], [4]]
    assert plain(batch["seq_lens"]) == plain(theirs["seq_lens"])
    assert plain(batch["obs"][batch["loss_mask"]]) == plain(theirs["obs"])


def test_each_reads_the_others_dicts():
    arguments = ("obs", gym.spaces.Box(-1, 1, (2,)), "-4:0:2", 3, 2, False, False)
    mine, theirs = epviz.ViewRequirement(*arguments), Theirs(*arguments)
    assert epviz.ViewRequirement.from_dict(theirs.to_dict()) == mine
    assert Theirs.from_dict(mine.to_dict()).to_dict() == theirs.to_dict()


def test_a_policy_without_a_model_gives_its_own_views():
    policy = NeverMerges()
    assert list(epviz.merge_view_requirements(policy)) == list(policy.view_requirements)
    policy.model = SimpleNamespace(view_requirements={"obs": Theirs(shift="-1:0")})
    inputs = epviz.input_dict(epviz.to_rllib(single()), policy)
    assert (plain(inputs["obs"]), plain(inputs["prev_actions"])) == ([[12, 13]], [3])


@pytest.mark.parametrize("lstm", [False, True])
def test_a_ppo_policy_acts_on_our_inputs_and_trains_on_our_batch(lstm):
    env = gym.make("CartPole-v1")
    model = {"fcnet_hiddens": [4], "use_lstm": lstm, "lstm_cell_size": 3, "max_seq_len": 4}
    config = PPOConfig().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    config.training(model={**model, "lstm_use_prev_action": lstm})
    env.action_space.n = 2  # RLlib sizes its LSTM with it, and torch refuses a numpy int.
    policy = PPOTorchPolicy(env.observation_space, env.action_space, config.to_dict())
    wanted = {k for k, view in policy.view_requirements.items() if view.used_for_compute_actions}

    def act(inputs):
        assert inputs.keys() == wanted | ({"seq_lens"} if lstm else set())
        actions, states, outputs = policy.compute_actions_from_input_dict(
            SampleBatch(dict(inputs)), explore=False
        )
        return actions, {**outputs, **{f"state_out_{i}": state for i, state in enumerate(states)}}

    def postprocess(draft):
        for block in draft.blocks:
            for key in ("advantages", "value_targets", "values_bootstrapped"):
                block.columns[key] = block.columns["rewards"] - block.columns["vf_preds"]

    (episode,) = epviz.record(env, act, views=policy, seed=0, max_steps=6)
    with pytest.raises(ValueError, match="stage of your own"):
        epviz.train_batch(episode, policy)
    batch = epviz.train_batch(episode, policy, after={"columns": postprocess})["default_policy"]
    assert batch["obs"].shape == ((2, 4, 4) if lstm else (6, 4))
    if lstm:
        state = episode.get_extra_model_outputs("state_out_1", 3)
        assert plain(batch["state_in_1"]) == [[0, 0, 0], plain(state)]
        assert plain(batch["prev_actions"].ravel()[1:6]) == plain(episode.get_actions())[:5]
