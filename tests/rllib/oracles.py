"""RLlib's collector, pipelines and policies, built directly so that no cluster is needed."""

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.policy.policy import Policy

import epviz
from tests.scripts import plain

OBSERVATIONS, ACTIONS = gym.spaces.Box(-1e4, 1e4, ()), gym.spaces.Discrete(9999)


class NeverMerges(Policy):
    def __init__(self, model=None):
        super().__init__(OBSERVATIONS, ACTIONS, {})
        self.model = model

    def compute_actions(self, *args, **kwargs):
        raise NotImplementedError


def usual_views(**more):
    """The views that RLlib gives every policy, and some more."""
    return {**NeverMerges().view_requirements, **more}


def collect(episode, views, *, shared=False, ids=True, **options):
    """RLlib's input dict at each observation of a single-agent episode, and its train batch."""
    learner = AgentCollector(views, **options)
    actor = learner if shared else AgentCollector(views, is_training=False, **options)
    collectors = [learner] if shared else [learner, actor]
    for collector in collectors:
        collector.add_init_obs(7, 0, 0, episode.get_observations(0), episode.get_infos(0))
    acting = [dict(actor.build_for_inference())]
    for t in range(len(episode)):
        step = {key: episode.get_extra_model_outputs(key, t) for key in episode.extra_model_outputs}
        step.update(
            new_obs=episode.get_observations(t + 1),
            actions=episode.get_actions(t),
            rewards=episode.get_rewards(t),
            infos=episode.get_infos(t + 1),
            terminateds=episode.is_terminated and t == len(episode) - 1,
            truncateds=episode.is_truncated and t == len(episode) - 1,
            **({"agent_index": 0} if ids else {}),
        )
        for collector in collectors:
            collector.add_action_reward_next_obs(dict(step))
        acting.append(dict(actor.build_for_inference()))
    return acting, learner.build_for_training(views)


def ours(episode, views, **options):
    """The same from epviz."""
    acting = [epviz.input_dict(episode, views, env_t=t) for t in range(len(episode) + 1)]
    return acting, epviz.train_batch(episode, views, **options)["default_policy"]


def over_time(acting, key):
    return [plain(inputs[key])[0] for inputs in acting]


class Weightless(TorchRLModule):
    def get_initial_state(self):
        return {"h": np.full(2, -1, np.float32)} if self.model_config.get("max_seq_len") else {}


class Pipelines:
    """RLlib's default pipelines for some modules, given as `{id: max_seq_len or None}`."""

    def __init__(self, lengths, *learner_pieces):
        specs = {
            id_: RLModuleSpec(Weightless, OBSERVATIONS, ACTIONS, model_config={"max_seq_len": n})
            for id_, n in lengths.items()
        }
        self.module = MultiRLModuleSpec(rl_module_specs=specs).build()
        config = PPOConfig().multi_agent(
            policies=set(lengths), policy_mapping_fn=lambda agent, *_, **__: min(lengths)
        )
        config.learners(learner_connector=lambda *_: list(learner_pieces))
        spaces = [gym.spaces.Dict({0: space}) for space in (OBSERVATIONS, ACTIONS)]
        self._learner = config.build_learner_connector(*spaces)
        self._to_module = config.build_env_to_module_connector(spaces={"__env_single__": spaces})

    def train(self, episodes, **options):
        return self._learner(rl_module=self.module, episodes=epviz.to_rllib(episodes, **options))

    def act(self, episode):
        """The batch by module, and the agent of each of its rows."""
        shared = {}
        batch = self._to_module(
            rl_module=self.module,
            episodes=[epviz.to_rllib(episode)],
            explore=False,
            shared_data=shared,
        )
        rows = shared.get("memorized_map_structure", {})
        return batch, {module: [agent for _, agent in keys] for module, keys in rows.items()}
