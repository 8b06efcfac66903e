"""Small games with known causes, played by policies that leave their probabilities.

In each, an agent is shown a target, and is paid for naming it. `bug` is the finding to be expected.
"""

import numpy as np
from gymnasium import spaces

import epviz

TARGETS = 3
SPACES = {
    "discrete": spaces.Discrete(TARGETS),
    "continuous": spaces.Box(-9, 9, (1,)),
    "nested": spaces.Dict(aim=spaces.Discrete(TARGETS), push=spaces.Box(-9, 9, (2,))),
}
NOISES = {
    "none": lambda rng, paid: paid,
    "gaussian": lambda rng, paid: paid + rng.normal(size=paid.shape),
    "cauchy": lambda rng, paid: paid + 0.3 * rng.standard_cauchy(paid.shape),
    "lognormal": lambda rng, paid: paid * rng.lognormal(0, 2, paid.shape),
    "sparse": lambda rng, paid: paid * (rng.random(paid.shape) < 0.2),
    "rare": lambda rng, paid: paid * (rng.random(paid.shape) < 0.01) * 100,
}


def _image(rng, target):
    image = rng.integers(0, 60, (24, 24, 3), np.uint8)
    image[8:16, 8 * target : 8 * target + 8] += 150
    return image


SIGHTS = {
    "vector": lambda rng, target: np.append(np.eye(TARGETS)[target], rng.normal(size=3)),
    "index": lambda rng, target: int(target),
    "image": lambda rng, target: {"camera": _image(rng, target), "fuel": (rng.random(),)},
}


def _sampled(rng, actions, targets, skill, play):
    """For each step and agent, the action and the policy's outputs."""
    shape = targets.shape
    if actions == "continuous":
        mean = skill * (targets - 1.0)[..., None] / 4
        drawn = mean + rng.normal(size=mean.shape) * (play != "greedy")
        return drawn, np.concatenate([mean, 0 * mean], -1)
    logits = rng.normal(size=(*shape, TARGETS)) / 2 + skill * np.eye(TARGETS)[targets]
    chosen, anything = logits.argmax(-1), rng.integers(TARGETS, size=shape)
    chosen = {
        "sampled": (logits + rng.gumbel(size=logits.shape)).argmax(-1),
        "greedy": chosen,
        "epsilon-greedy": np.where(rng.random(shape) < 0.2, anything, chosen),
        "random": anything,
    }[play]
    if actions == "discrete":
        return chosen, logits
    nested = [[{"aim": aim, "push": rng.normal(size=2)} for aim in row] for row in chosen]
    return nested, np.concatenate([logits, np.zeros((*shape, 4))], -1)


def _paid(pay, good, actions):
    others = good.sum(1, keepdims=True) - good
    if pay == "physics":  # The action pushes a mass, and the reward is where that was.
        speed, paid = 0, np.zeros_like(good)
        for t in range(1, len(good)):
            speed = 0.75 * speed + good[t - 1] - 0.4
            paid[t] = paid[t - 1] + speed
        return paid
    if pay == "afterglow":  # It sets a state that fades.
        paid = np.zeros_like(good)
        for t in range(1, len(good)):
            paid[t] = 0.7 * paid[t - 1] + good[t - 1]
        return paid
    if pay == "dilemma":  # Giving costs 1, and brings each of the others 5.
        gives = (np.asarray(actions) == 0).astype(float)
        return 5 * (gives.sum(1, keepdims=True) - gives) - gives
    return {
        "own": good,
        "team": good + others,
        "zero-sum": good - others,
        "one-earns": np.broadcast_to(good[:, :1], good.shape),
        "constant": np.full_like(good, 0.1),
    }[pay]


def play(
    steps,
    bug=None,
    *,
    seed=0,
    agents=2,
    actions="discrete",
    sight="vector",
    pay="own",
    noise="none",
    turns=False,
    length=25,
    skill=0.0,
    policy="sampled",
    delay=1,
):
    """Episodes in which each agent acts `steps` times in all."""
    rng, ids, episodes = np.random.default_rng(seed), [f"p{i}" for i in range(agents)], []
    for start in range(0, steps, length):
        size = min(length, steps - start)
        targets = rng.integers(TARGETS, size=(size + 1, agents))
        shown = np.roll(targets, 1, 1) if bug == "swapped-observation" else targets
        taken, inputs = _sampled(rng, actions, shown[:-1], skill, policy)
        applied = np.roll(taken, 1, 1) if bug == "swapped-action" else taken
        good = _goodness(actions, applied, targets[:-1])
        if pay == "blind":  # Whatever it does, the reward follows what it was shown.
            paid = targets[:-1].astype(float)
        else:
            paid = _paid(pay, good, taken)
        paid = NOISES[noise](rng, paid)
        if bug == "swapped-reward":
            paid = np.roll(paid, 1, 1)
        elif bug == "late-reward":
            paid = np.vstack([np.zeros((delay, agents)), paid])[:size]
        seen = [[SIGHTS[sight](rng, target) for target in row] for row in shown]
        episode = epviz.MultiAgentEpisode(
            f"{seed}-{start}", action_space=dict.fromkeys(ids, SPACES[actions])
        )
        goes_to = -(bug == "swapped-reward") if pay == "own" else None
        _record(episode, ids, seen, taken, inputs, paid.tolist(), turns, goes_to)
        episodes.append(episode)
    return episodes


def _goodness(actions, taken, targets):
    if actions == "continuous":
        return -abs(taken[..., 0] - targets + 1)
    aims = taken if actions == "discrete" else [[one["aim"] for one in row] for row in taken]
    return (np.asarray(aims) == targets).astype(float)


def _record(episode, ids, seen, taken, inputs, paid, turns, goes_to):
    """In turns, a move is paid at once if it is one agent's doing, and else when the round ends."""
    everyone = range(len(ids))
    groups = [[i] for i in everyone] if turns else [everyone]
    episode.add_env_reset(observations={ids[i]: seen[0][i] for i in groups[0]})
    for t in range(len(paid)):
        for at, group in enumerate(groups):
            ends_round = at == len(groups) - 1
            is_last = ends_round and t == len(paid) - 1
            observers = everyone if is_last else groups[(at + 1) % len(groups)]
            if goes_to is None:
                payees = everyone if ends_round else ()
            else:
                payees = [(i - goes_to) % len(ids) for i in group]
            episode.add_env_step(
                {ids[i]: seen[t + ends_round][i] for i in observers},
                {ids[i]: taken[t][i] for i in group},
                {ids[i]: paid[t][i] if i in payees else 0.0 for i in {*group, *payees}},
                truncateds={"__all__": is_last},
                extra_model_outputs={ids[i]: {"action_dist_inputs": inputs[t, i]} for i in group},
            )
