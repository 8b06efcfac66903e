"""A line of play, written as a pytest test."""

from __future__ import annotations

import inspect
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from epviz.engine import leaves
from epviz.engine.values import same
from epviz.extras import is_a
from epviz.live.line import LineOfPlay

_SCRIPT = '''"""Plays an episode from epviz's live debugger again."""

{imports}

# {order}
ACTIONS = {actions}


def make_env():
{body}


def replay():
{replay}
    return epviz.record(make_env(), policy, seed={seed}, max_steps={steps})[0]


def test_the_episode_plays_as_it_did():
    episode = replay()
{claims}
'''
_NO_ERRORS = """

def test_the_episode_has_no_errors():
    # To accept a finding, such as an illegal move in ACTIONS: ignore=["masked-action"]
    epviz.testing.assert_clean(replay())
"""
_LONE = """    actions = iter(ACTIONS)

    def policy(observation):
        return next(actions)
"""
_BY_AGENT = """    actions = {{agent: iter(its) for agent, its in ACTIONS.items()}}

    def policy(observation, agent_id):
        return next(actions[{key}])
"""


class UnwritableError(ValueError):
    """A value that no literal can stand for."""


# Each script carries the source of these two, so they use nothing of epviz's.
def checksum(value: object) -> int:
    """Floats count to five decimals. Objects that are neither numbers nor text do not count."""
    if isinstance(value, dict):
        value = sorted((str(key), checksum(part)) for key, part in value.items())
    elif isinstance(value, list | tuple):
        value = [checksum(part) for part in value]
    array = np.asarray(value.cpu().tolist() if hasattr(value, "cpu") else value)
    if array.dtype.kind == "f":
        array = array.astype(float).round(5) + 0.0  # The sum turns -0.0 into 0.0.
    return zlib.crc32(b"" if array.dtype.hasobject else array.tobytes())


def checksums(episode: Any) -> list[int]:
    """One for each of an agent's observations, with the reward that came with it."""
    steps = zip(episode.get_observations(), [0, *episode.get_rewards()], strict=False)
    return [checksum(step) % 100_000 for step in steps]


def script_of(env: Any, line: LineOfPlay, env_source: str | None = None) -> str:
    """The test passes if the env gives the same again. If that raised, it fails until mended."""
    play, writer = line.play, _Writer()
    episode, is_multi = play.episode, play.driver.multi_agent
    own = episode.agent_episodes if is_multi else {None: episode}
    actions: dict[Any, list[str]] = {agent: [] for agent in own}
    for move in line.moves:
        for agent, choice in move.items():
            actions.setdefault(agent, []).append(writer.literal(choice.action))
    is_plain = all(type(agent) in (str, int) for agent in actions)
    keys = {agent: repr(agent if is_plain else str(agent)) for agent in actions}
    key = "agent_id" if is_plain else "str(agent_id)"

    def table(lists: Mapping[Any, list[str]]) -> str:
        if not is_multi:
            return _listed(lists[None], "")
        rows = (f"    {keys[agent]}: {_listed(its, '    ')},\n" for agent, its in lists.items())
        return "".join(["{\n", *rows, "}"])

    claims, tail = [f"assert len(episode) == {len(line.moves)}"], ""
    if len(line.moves) > len(episode):
        claims.insert(0, "# The env failed in the last step. This passes once it no longer does.")
    else:
        claims = [*writer.claims(episode, keys if is_multi else None, key), *claims]
        expected = table({agent: list(map(str, checksums(its))) for agent, its in own.items()})
        sources = map(inspect.getsource, (checksums, checksum))
        tail = "".join(f"\n\n{part}" for part in (*sources, f"CHECKSUMS = {expected}\n"))
    body = writer.env(env, env_source)
    return (_SCRIPT + _NO_ERRORS * bool(line.moves) + "{tail}").format(
        imports="\n".join(sorted(writer.imports, key=lambda line: (line[0] == "f", line))),
        order="Each agent's actions, in order." if is_multi else "In order.",
        actions=table(actions),
        body=_indented(body),
        replay=_BY_AGENT.format(key=key) if is_multi else _LONE,
        seed=play.seed,
        steps=len(line.moves),
        claims=_indented(claims),
        tail=tail,
    )


class _Writer:
    """Writes values and envs as Python, and collects the imports that these need."""

    def __init__(self) -> None:
        self.imports = {"import epviz"}

    def literal(self, value: Any) -> str:
        """It never uses the repr of a class of the user's, which could be any text."""
        if leaves.is_tensor(value):
            self.imports.add("import torch")
            device = "" if value.device.type == "cpu" else f", device={str(value.device)!r}"
            return f"torch.tensor({self.literal(value.tolist())}, dtype={value.dtype}{device})"
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self.imports.add("import numpy as np")
            return f"np.array({self.literal(value.tolist())}, {value.dtype.name!r})"
        if isinstance(value, np.floating):  # As a Python float it would round another way.
            self.imports.add("import numpy as np")
            return f"np.{value.dtype.name}({self.literal(float(value))})"
        if isinstance(value, np.bool_ | np.integer | np.str_):
            return self.literal(value.item())
        if isinstance(value, Mapping):
            pairs = (f"{self.literal(key)}: {self.literal(part)}" for key, part in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(self.literal, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
        if value is None or isinstance(value, bool):
            return repr(value)
        for kind in (int, str, bytes):
            if isinstance(value, kind):
                return kind.__repr__(value)
        raise UnwritableError(
            f"A value of type {type(value).__name__} cannot be written as Python."
        )

    def claims(self, episode: Any, keys: Mapping[Any, str] | None, key: str) -> Iterator[str]:
        """`keys` has the literal for each agent, and `key` is the expression that gives it."""
        self.imports |= {"import numpy as np", "import pytest", "import zlib"}
        self.imports.add("from typing import Any")
        if keys is None:
            yield "assert checksums(episode) == CHECKSUMS  # An index is an env step."
            yield f"assert episode.get_return() == {self._approx(episode.get_return())}"
        else:
            yield f"agents = {{{key}: its for agent_id, its in episode.agent_episodes.items()}}"
            yield "assert agents.keys() == CHECKSUMS.keys()"
            for agent, its in episode.agent_episodes.items():
                name = keys[agent]
                yield f"assert checksums(agents[{name}]) == CHECKSUMS[{name}]"
                yield f"assert agents[{name}].get_return() == {self._approx(its.get_return())}"
            total = self._approx(episode.get_return(include_hanging_rewards=True))
            yield f"assert episode.get_return(include_hanging_rewards=True) == {total}"
        yield f"assert episode.is_terminated is {bool(episode.is_terminated)}"
        yield f"assert episode.is_truncated is {bool(episode.is_truncated)}"

    def _approx(self, value: Any) -> str:
        plain = np.asarray(leaves.to_host(value)).tolist()
        return (
            f"pytest.approx({self.literal(plain)}{', nan_ok=True' * bool(np.isnan(plain).any())})"
        )

    def env(self, env: Any, source: str | None) -> list[str]:
        """The body of `make_env`. An env does not always tell how it was made."""
        for way in (self._registered, self._of_pettingzoo, self._constructed):
            before = set(self.imports)
            try:
                if lines := way(env):
                    return ["# Written from what the env tells of itself. Check it.", *lines]
            except UnwritableError:
                self.imports = before
        if source is not None:
            return ["# Outside the notebook, build the env here.", f"return {source}"]
        return [f"raise NotImplementedError({f'Build your {type(env).__name__} here.'!r})"]

    def _registered(self, env: Any) -> list[str]:
        spec = getattr(env, "spec", None)
        if not isinstance(spec, gymnasium.envs.registration.EnvSpec):
            return []
        self.imports.add("import gymnasium")
        usual = gymnasium.registry.get(spec.id, spec)
        arguments = {**spec.kwargs}
        if spec.max_episode_steps != usual.max_episode_steps:
            arguments["max_episode_steps"] = spec.max_episode_steps or -1
        if not (module := type(env.unwrapped).__module__).startswith(("gymnasium.", "__")):
            self.imports.add(f"import {_dotted(module)}")  # That may be what registers it.
        call = ", ".join([repr(spec.id), *self._keywords(arguments)])
        if isinstance(env, gymnasium.vector.VectorEnv):
            if env is not env.unwrapped:  # Its spec does not list the vector wrappers.
                raise UnwritableError(type(env).__name__)
            return [f"return gymnasium.make_vec({call})"]
        lines = [f"env = gymnasium.make({call})"]
        for wrapper in spec.additional_wrappers:
            if wrapper.kwargs is None:
                raise UnwritableError(wrapper.name)
            name = self._imported(*wrapper.entry_point.split(":"))
            lines.append(f"env = {name}({', '.join(['env', *self._keywords(wrapper.kwargs)])})")
        return [*lines, "return env"]

    def _of_pettingzoo(self, env: Any) -> list[str]:
        """A game's module has `env` and `parallel_env`, which add PettingZoo's usual wrappers."""
        raw, layer = getattr(env, "unwrapped", env), env
        if layer is raw or not (is_a(raw, "pettingzoo", "AECEnv") or hasattr(raw, "agents")):
            return []
        while layer is not raw:
            if type(layer).__name__ not in _USUAL_WRAPPERS:
                raise UnwritableError(type(layer).__name__)
            layer = vars(layer).get("aec_env") or layer.env
        module, factory = type(raw).__module__, "env" if hasattr(env, "last") else "parallel_env"
        if not callable(getattr(sys.modules.get(module), factory, None)):
            return []
        return self._call(self._imported(module, factory), raw)

    def _constructed(self, env: Any) -> list[str]:
        return self._call(self._imported(type(env).__module__, type(env).__qualname__), env)

    def _call(self, factory: str, env: Any) -> list[str]:
        """Its arguments are those kept for pickling, or else attributes of the same names."""
        signature, own = inspect.signature(type(env)), getattr(env, "__dict__", {})
        parameters = signature.parameters
        if "_ezpickle_kwargs" in own:
            given = dict(zip(parameters, own["_ezpickle_args"], strict=False))
            given, unknown = given | own["_ezpickle_kwargs"], []
        else:
            given = {name: own[name] for name in parameters if name in own}
            unknown = [name for name in parameters if name not in (*own, "render_mode")]
        try:
            signature.bind(**given)
        except TypeError as error:
            raise UnwritableError(str(error)) from None
        usual = {name: parameter.default for name, parameter in parameters.items()}
        chosen = {k: v for k, v in given.items() if k not in usual or not same(v, usual[k])}
        note = [f"# It does not tell what it got for: {', '.join(unknown)}."] if unknown else []
        return [*note, f"return {factory}({', '.join(self._keywords(chosen))})"]

    def _keywords(self, arguments: Mapping[str, Any]) -> list[str]:
        shown = (name for name in arguments if name != "render_mode")
        return [f"{_dotted(name)}={self.literal(arguments[name])}" for name in shown]

    def _imported(self, module: str, name: str) -> str:
        if module == "__main__" or not name.isidentifier():
            raise UnwritableError(name)
        self.imports.add(f"from {_dotted(module)} import {name}")
        return name


_USUAL_WRAPPERS = {
    "AssertOutOfBoundsWrapper",
    "ClipOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
    "TerminateIllegalWrapper",
    "aec_to_parallel_wrapper",
    "parallel_to_aec_wrapper",
}


def _dotted(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UnwritableError(name)
    return name


def _listed(items: list[str], indent: str) -> str:
    """A list whose lines are filled to about 80 columns."""
    if len(whole := ", ".join(items)) <= 60:
        return f"[{whole}]"
    rows = [""]
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) > 70:
            rows.append("")
        rows[-1] += f" {item},"
    return "".join(["[\n", *(f"{indent}   {row}\n" for row in rows), f"{indent}]"])


def _indented(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)
