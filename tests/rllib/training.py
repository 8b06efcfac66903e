"""Training with a runner and a Learner that are built directly, with no cluster."""

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.minibatch_utils import ShardEpisodesIterator

from epviz.sources import episodes_of


def ppo(env="CartPole-v1", env_config=None, **model):
    """A small, seeded config. Add `.multi_agent(...)` for a multi-agent env."""
    return (
        PPOConfig()
        .environment(env, env_config=env_config or {}, disable_env_checking=True)
        .env_runners(num_env_runners=0)
        .rl_module(model_config={"fcnet_hiddens": [8], **model})
        .training(num_epochs=2, minibatch_size=32)
        .debugging(seed=0)
    )


def built(config):
    runner = (MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner)(config=config)
    learner = config.build_learner(spaces=runner.get_spaces())
    sync(runner, learner)
    return runner, learner


def sync(runner, learner):
    state = learner.get_state(components="rl_module", inference_only=True)
    runner.set_state({"rl_module": state["rl_module"], "weights_seq_no": learner._weights_seq_no})


def train(config, iterations=2, steps=40, shards=1):
    """Call `capture` on the config first. With `shards`, chunks are sliced as for so many Learners.

    Returns the Learner.
    """
    runner, learner = built(config)
    for _ in range(iterations):
        chunks = [chunk.to_numpy() for chunk in runner.sample(num_timesteps=steps)]
        lookback = config.episode_lookback_horizon
        for shard in ShardEpisodesIterator(chunks, shards, lookback) if shards > 1 else [chunks]:
            learner.update(
                episodes=shard,
                timesteps={"num_env_steps_sampled_lifetime": 0},
                num_epochs=config.num_epochs,
                minibatch_size=config.minibatch_size,
                shuffle_batch_per_epoch=True,
            )
        sync(runner, learner)
    runner.stop()
    return learner


def records(source):
    """The `EpisodeRecord` of each episode."""
    episodes = episodes_of(source)
    return [episodes.record(at) for at in range(len(episodes))]
