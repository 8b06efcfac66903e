"""Asking an env what it looks like, whichever library it is written for."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from epviz.engine.film import Frame
from epviz.engine.leaves import is_tensor, to_host
from epviz.envs.driver import describe
from epviz.extras import is_a

DREW_NOTHING = "The env's render() returned nothing. It has to return a picture or text."
_MODES = ("rgb_array", "ansi")
# Where wrappers keep their env: Gymnasium's and PettingZoo's, RLlib's for PettingZoo,
# Stable-Baselines3's, and our sub-envs.
_INSIDE = ("env", "aec_env", "par_env", "venv", "_envs")
_MAX_WRAPPERS = 100


def why_no_frames(env: Any) -> str | None:
    """None if the env is set to give pictures or text. Otherwise, how to set it so."""
    mode = mode_of(env)
    if mode and not mode.startswith("human"):
        return None if callable(getattr(env, "render", None)) else "The env has no render()."
    problem = "The env has no render mode, so it draws no frames."
    if mode:
        problem = f"The env's render mode is {mode!r}, which draws on a screen and gives no frames."
    *_, core = layers_of(env)
    return f"{problem} {_remedy(core)}"


def mode_of(env: Any) -> str:
    """Its render mode, which is empty if it has none."""
    modes = (getattr(layer, "render_mode", None) for layer in layers_of(env))
    return str(next(filter(None, modes), ""))


def take_frame(env: Any) -> Frame | None:
    """What the env draws now, or None if it gives nothing. Raises what `render` raises."""
    # RLlib's wrappers pass PettingZoo an argument that it no longer takes.
    for wrapper, inside in (("PettingZooEnv", "env"), ("ParallelPettingZooEnv", "par_env")):
        if is_a(bare := getattr(env, "unwrapped", env), "ray", wrapper):
            env = getattr(bare, inside)
    return frame_of(env.render(), mode_of(env))


class Camera:
    """Films every n-th episode of a run that has to go on, whatever `render` does.

    Args:
        on_trouble: Is told, as a sentence, why an episode or a step has no frame.

    Attributes:
        no_frames: Why the env of the last episode that was due gives none.
        taken: The bytes of all frames so far.
    """

    def __init__(self, every: int, on_trouble: Callable[[str], None]) -> None:
        self._every, self._on_trouble = every, on_trouble
        self._episodes = self.taken = 0
        self.no_frames: str | None = None

    def films_next(self, env: Any) -> bool:
        """Ask once for each episode that is kept. The first is filmed."""
        number, self._episodes = self._episodes, self._episodes + 1
        if number % self._every:
            return False
        self.no_frames = why_no_frames(env)
        if self.no_frames is not None:
            self._on_trouble(self.no_frames)
        return self.no_frames is None

    def shoot(self, take: Callable[[], Frame | None]) -> Frame | None:
        """`take()`, or None if that raises."""
        try:
            frame = take()
        except Exception as error:
            self._on_trouble(f"Rendering raised {error!r:.300}.")
            return None
        if frame is None:
            self._on_trouble(DREW_NOTHING)
        else:
            self.taken += len(frame.source)
        return frame


def frame_of(drawn: Any, mode: str = "") -> Frame | None:
    """What `render` returned in some render mode, compressed.

    Of a list of frames, the last shows the present. Texts are such a list only in a mode like
    "ansi_list", and are otherwise the lines of one frame.
    """
    if isinstance(drawn, np.ndarray) and drawn.dtype.kind == "U" and drawn.ndim in (1, 2):
        drawn = "\n".join(map("".join, drawn))
    if isinstance(drawn, list | tuple):
        if not drawn:
            return None
        if all(isinstance(item, str) for item in drawn) and not mode.endswith("_list"):
            drawn = "\n".join(line.removesuffix("\n") for line in drawn)
        elif _is_whole(drawn[-1]):
            drawn = drawn[-1]
    if isinstance(drawn, io.StringIO):
        drawn = drawn.getvalue()
    if drawn is None:
        return None
    return Frame.of_text(drawn) if isinstance(drawn, str) else Frame.of_pixels(_pixels(drawn))


def _is_whole(item: Any) -> bool:
    """Whether an item of a list is a frame, and not a row of pixels."""
    return not isinstance(item, list | tuple | int | float) and getattr(item, "ndim", 2) >= 2


def _pixels(drawn: Any) -> NDArray[np.uint8]:
    if isinstance(drawn, Image.Image) and not drawn.mode.startswith(("I", "F")):  # These are deep.
        drawn = drawn.convert("RGBA" if drawn.has_transparency_data else "RGB")
    pixels = np.asarray(to_host(drawn) if is_tensor(drawn) else drawn)
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] > 4 and len(pixels) in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype.kind not in "buif" or pixels.ndim not in (2, 3) or not 1 <= channels <= 4:
        raise ValueError(
            "Expected render() to return text, or a picture of shape (height, width) or "
            f"(height, width, 3 or 4), got {describe(pixels if pixels.ndim else drawn)}."
        )
    if pixels.dtype == np.uint8:
        return pixels
    # Floats run from 0 to 1, give or take an overshoot, or else from 0 to 255.
    finite = pixels[np.isfinite(pixels)]
    brightest, white = finite.max(initial=0), 255
    if pixels.dtype.kind in "bf" and brightest < 2:
        white = 1
    elif pixels.dtype == np.uint16 and brightest > 255:
        white = 65535
    scaled = np.nan_to_num(pixels.astype(np.float32) * (255 / white))
    return np.clip(scaled, 0, 255).round().astype(np.uint8)


def layers_of(env: Any) -> Iterator[Any]:
    """The env and those inside it, since some wrappers do not pass the render mode on."""
    for _ in range(_MAX_WRAPPERS):
        yield env
        held = getattr(env, "__dict__", {})
        inside = [held.get(name) for name in _INSIDE]
        inside += held["envs"][:1] if isinstance(held.get("envs"), list) else ()
        env = next((part for part in inside if hasattr(part, "step")), None)
        if env is None:
            return


def _remedy(core: Any) -> str:
    metadata = getattr(core, "metadata", None)
    offered = metadata.get("render_modes", ()) if isinstance(metadata, Mapping) else ()
    mode = next((mode for mode in _MODES if mode in (offered or ())), None)
    if mode is None:
        return (
            "Give it a render() that returns a picture or text, and set its render_mode to "
            '"rgb_array" or "ansi".'
        )
    setting = f'render_mode="{mode}"'
    name = getattr(getattr(core, "spec", None), "id", "")
    if is_a(core, "gymnasium", "Env") and name and not name.startswith("rllib-"):
        return f'Make it with gymnasium.make("{name}", {setting}).'
    if is_a(core, "pettingzoo", "AECEnv") or is_a(core, "pettingzoo", "ParallelEnv"):
        return f"Pass {setting} to pettingzoo.make(), or to its module's env() or parallel_env()."
    return f"Make it with {setting}, so that it has that attribute."
