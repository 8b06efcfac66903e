"""Asking an env what it looks like, whichever library it is written for."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from epviz.engine.film import Frame
from epviz.engine.leaves import is_tensor, to_host
from epviz.envs.driver import describe, is_a

_MODES = ("rgb_array", "ansi")
# Where wrappers keep their env: Gymnasium's and PettingZoo's, and RLlib's for PettingZoo.
_INSIDE = ("env", "aec_env", "par_env")
_MAX_WRAPPERS = 100


def why_no_frames(env: Any) -> str | None:
    """None if the env is set to give pictures or text. Otherwise, how to set it so."""
    layers = list(_layers(env))
    mode = next(filter(None, (getattr(layer, "render_mode", None) for layer in layers)), None)
    if mode is not None and not str(mode).startswith("human"):
        return None if callable(getattr(env, "render", None)) else "The env has no render()."
    problem = "The env has no render mode, so it draws no frames."
    if mode is not None:
        problem = f"The env's render mode is {mode!r}, which draws on a screen and gives no frames."
    return f"{problem} {_remedy(layers)}"


def take_frame(env: Any) -> Frame | None:
    """What the env draws now, or None if it gives nothing. Raises what `render` raises."""
    # RLlib's wrappers pass PettingZoo an argument that it no longer takes.
    for wrapper, inside in (("PettingZooEnv", "env"), ("ParallelPettingZooEnv", "par_env")):
        if is_a(bare := getattr(env, "unwrapped", env), "ray", wrapper):
            env = getattr(bare, inside)
    return frame_of(env.render())


def frame_of(drawn: Any) -> Frame | None:
    """What `render` returned, compressed. Of a list of frames, the last shows the present."""
    if isinstance(drawn, list | tuple) and (not drawn or _is_whole(drawn[-1])):
        drawn = drawn[-1] if drawn else None
    if isinstance(drawn, io.StringIO):
        drawn = drawn.getvalue()
    if drawn is None:
        return None
    return Frame.of_text(drawn) if isinstance(drawn, str) else Frame.of_pixels(_pixels(drawn))


def _is_whole(item: Any) -> bool:
    """Whether an item of a list is a frame, and not a row of pixels."""
    return not isinstance(item, list | tuple | int | float) and getattr(item, "ndim", 2) >= 2


def _pixels(drawn: Any) -> NDArray[np.uint8]:
    if isinstance(drawn, Image.Image):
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
    scale = 255 if pixels.dtype.kind in "bf" and finite.max(initial=0) < 2 else 1
    scaled = np.nan_to_num(pixels.astype(np.float32) * scale)
    return np.clip(scaled, 0, 255).round().astype(np.uint8)


def _layers(env: Any) -> Iterator[Any]:
    """The env and those inside it, since some wrappers do not pass the render mode on."""
    for _ in range(_MAX_WRAPPERS):
        yield env
        held = getattr(env, "__dict__", {})
        env = next((held[name] for name in _INSIDE if hasattr(held.get(name), "step")), None)
        if env is None:
            return


def _remedy(layers: list[Any]) -> str:
    core = layers[-1]
    metadata = getattr(core, "metadata", None)
    offered = metadata.get("render_modes", ()) if isinstance(metadata, Mapping) else ()
    mode = next((mode for mode in _MODES if mode in (offered or ())), None)
    if mode is None:
        return (
            "Give it a render() that returns a picture or text, and set its render_mode to "
            '"rgb_array" or "ansi".'
        )
    setting = f'render_mode="{mode}"'
    if name := getattr(getattr(core, "spec", None), "id", None):
        return f'Make it with gymnasium.make("{name}", {setting}).'
    if is_a(core, "pettingzoo", "AECEnv") or is_a(core, "pettingzoo", "ParallelEnv"):
        parallel = any(is_a(layer, "pettingzoo", "ParallelEnv") for layer in layers)
        return f"Make it with {'parallel_env' if parallel else 'env'}({setting})."
    return f"Make it with {setting}."
