"""The seeded bugs: a healthy run with one thing changed, and the codes that would name it."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from mpe2 import simple_spread_v4
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from benchmarks.zoo import env_bugs as envs
from benchmarks.zoo import games
from benchmarks.zoo import trainer_bugs as pieces
from benchmarks.zoo.healthy import board, lstm, unclipped
from benchmarks.zoo.training import Case, each_its_own, ppo, shared

BUGS: list[Case] = []
GAMES = {games.Darts: "darts", games.Quiz: "quiz", games.Doors: "doors", games.Nim: "Nim"}


def seed(
    name: str, env: str, codes: str, what: Any, config: Callable[[], AlgorithmConfig], **sizes: int
) -> None:
    """`what` is a sentence, or the class that holds the bug."""
    story = what if isinstance(what, str) else what.__doc__
    BUGS.append(Case(name, env, story.rstrip("."), config, tuple(codes.split()), **sizes))


def cartpole(wrapper: Callable[[gym.Env], gym.Env] = gym.Wrapper) -> AlgorithmConfig:
    return ppo(lambda: wrapper(games.cartpole()))


def pendulum(wrapper: Callable[[gym.Env], gym.Env] = gym.Wrapper) -> AlgorithmConfig:
    return unclipped(ppo(lambda: wrapper(games.pendulum())))


def as_image() -> gym.Env:
    """RLlib stacks only images."""
    return gym.wrappers.ReshapeObservation(games.cartpole(), (2, 2, 1))


def in_cartpole(name: str, codes: str, wrapper: type, **sizes: int) -> None:
    seed(name, "CartPole", codes, wrapper, lambda: cartpole(wrapper), **sizes)


def in_pendulum(name: str, codes: str, wrapper: type, **sizes: int) -> None:
    seed(name, "Pendulum", codes, wrapper, lambda: pendulum(wrapper), **sizes)


def in_game(name: str, codes: str, game: type, **sizes: int) -> None:
    env = next(title for kind, title in GAMES.items() if issubclass(game, kind))
    seed(name, env, codes, game, lambda: each_its_own(game), **sizes)


def in_model(name: str, codes: str, model: type, **sizes: int) -> None:
    seed(name, "connect four", codes, model, lambda: board(model), **sizes)


def piece(kind: type, **arguments: Any) -> Callable[..., Any]:
    return lambda *_, **__: kind(**arguments)


# The Learner gets other data than was sampled.
seed(
    "clipped-rewards",
    "Pendulum",
    "changed-reward",
    pieces.ClipRewards,
    lambda: pendulum().learners(learner_connector=piece(pieces.ClipRewards)),
    steps=800,
)
seed(
    "learner-filter",
    "CartPole",
    "changed-observation logp-mismatch",
    pieces.StandardiseForLearner,
    lambda: cartpole().learners(learner_connector=piece(pieces.StandardiseForLearner)),
    steps=800,
)
seed(
    "runner-filter",
    "Pendulum",
    "changed-observation logp-mismatch",
    pieces.ScaleForActing,
    lambda: pendulum().env_runners(env_to_module_connector=piece(pieces.ScaleForActing)),
    steps=800,
)
seed(
    "clipped-actions",
    "Pendulum",
    "changed-action",
    pieces.ClipStoredActions,
    lambda: pendulum().callbacks(pieces.ClipStoredActions),
    steps=800,
)
in_model("dropout", "logp-mismatch", pieces.WithDropout, steps=800)
in_model("half-masked", "logp-mismatch", pieces.MaskedOnlyToAct, steps=800)

# Modules.
seed(
    "left-out",
    "simple_speaker_listener",
    "module-not-trained",
    "`policies_to_train` lacks the listener",
    lambda: each_its_own(games.speaker_listener).multi_agent(policies_to_train=["speaker_0"]),
    steps=800,
)
seed(
    "mapping-typo",
    "connect four",
    "module-unused",
    'The mapping function compares the id with `0`, not `"player_0"`',
    lambda: board().multi_agent(
        policy_mapping_fn=lambda agent, *_, **__: "player_0" if agent == 0 else "player_1"
    ),
    steps=800,
)
seed(
    "random-mapping",
    "darts",
    "module-changed",
    "The mapping function draws a module at random",
    lambda: each_its_own(games.Darts).multi_agent(
        policy_mapping_fn=lambda *_, **__: random.choice(["red", "blue"])
    ),
    steps=800,
)

# Values, advantages and states.
seed(
    "large-rewards",
    "CartPole",
    "value-clipped",
    "Rewards are in hundreds, with the default `vf_clip_param`",
    lambda: cartpole(lambda env: gym.wrappers.TransformReward(env, lambda reward: 100 * reward)),
    steps=800,
)
seed(
    "flat-gae",
    "CartPole",
    "advantage-leak",
    pieces.OwnAdvantages,
    lambda: unclipped(cartpole()).learners(learner_class=pieces.OwnAdvantages),
    steps=800,
)
seed(
    "kept-state",
    "CartPole",
    "state-not-reset",
    pieces.KeepsState,
    lambda: lstm().rl_module(rl_module_spec=RLModuleSpec(pieces.KeepsState)),
    steps=800,
)

# The run as a whole.
in_cartpole("zero-observation", "constant-observation", envs.UnfilledObservation, steps=800)
in_cartpole("stale-observation", "constant-observation", envs.StaleObservation, steps=800)
seed(
    "high-lr",
    "doors",
    "policy-collapsed",
    "The learning rate is 3, not 3e-4",
    lambda: each_its_own(games.Doors).training(lr=3.0),
)
seed(
    "raw-pixels",
    "CartPole",
    "policy-collapsed",
    "Observations are mapped to 0..255 for a ReLU net, and never scaled back",
    lambda: ppo(
        lambda: gym.wrappers.TransformObservation(
            games.cartpole(),
            lambda seen: (128 + 20 * seen).clip(0, 255),
            gym.spaces.Box(0, 255, (4,)),
        ),
        fcnet_activation="relu",
    ),
)
in_pendulum("old-done", "time-limit-as-terminated", envs.OldDone, steps=3200)
seed(
    "old-dones",
    "simple_spread",
    "time-limit-as-terminated",
    envs.OldDones,
    lambda: shared(lambda: envs.OldDones(simple_spread_v4.parallel_env())),
    steps=800,
)
in_cartpole("fixed-seed", "repeated-episodes", envs.FixedSeed, steps=800)
in_game("same-generator", "repeated-episodes", envs.OwnGenerator, runners=4)

# Cause and effect.
in_game("sorted-rewards", "swapped-reward", envs.SortedRewards)
in_game("sorted-actions", "swapped-reward", envs.SortedActions)
in_game("pays-next-player", "swapped-reward", envs.PaysNextPlayer)
in_game("pays-loser", "swapped-reward", envs.PaysLoser, steps=3200)
in_game("scores-first", "late-reward", envs.ScoresFirst)
in_pendulum("stored-reward", "late-reward", envs.StoredReward, steps=3200)
in_game("sorted-observations", "swapped-observation", envs.SortedObservations)
in_game("sorted-targets", "swapped-observation", envs.SortedDarts)

# Single episodes.
in_game("loser-sees-nothing", "lost-transition", envs.LoserSeesNothing)
in_game("never-all-done", "missed-reset", envs.NeverAllDone, steps=400)
in_game("survivor", "lost-bootstrap", envs.Knockout, steps=400)
in_game("team-bonus", "after-done", envs.TeamBonus, steps=400)
in_game("early-penalty", "orphan-reward", envs.EarlyPenalty, steps=400)
in_cartpole("log-of-speed", "non-finite", envs.LogOfSpeed, steps=400)
in_cartpole("degrees", "out-of-space", envs.Degrees, steps=400)
in_cartpole("one-buffer", "reused-buffer", envs.OneBuffer, steps=400)
in_model("unmasked", "masked-action", pieces.Unmasked, steps=400)
seed(
    "raw-actions",
    "Pendulum",
    "out-of-space",
    "`normalize_actions=False`, with no clipping",
    lambda: pendulum().environment(normalize_actions=False),
    steps=400,
)
seed(
    "whole-episodes",
    "CartPole",
    "discarded-steps",
    '`batch_mode="complete_episodes"` with four envs a runner',
    lambda: cartpole().env_runners(batch_mode="complete_episodes", num_envs_per_env_runner=4),
    steps=400,
)
seed(
    "frame-stack",
    "CartPole",
    "short-lookback",
    "Four frames are stacked, with the default lookback of 1",
    lambda: (
        ppo(as_image, conv_filters=[[8, 2, 1]])
        .env_runners(env_to_module_connector=piece(FrameStackingEnvToModule, num_frames=4))
        .learners(learner_connector=piece(FrameStackingLearner, num_frames=4))
    ),
    steps=800,
)
