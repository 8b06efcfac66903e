"""`policy`: an Algorithm checkpoint as something to play with, and finding it on disk."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from epviz.envs.teams import Team
from epviz.extras import require
from epviz.io.discovery import is_checkpoint, natural_order
from epviz.rllib.versions import require_ray_for
from epviz.wording import printable

MODULES = Path("learner_group", "learner", "rl_module")


def policy(checkpoint: Any, *, explore: bool | None = None) -> Team:
    """An RLlib Algorithm checkpoint as a policy for `record`, `debug` and `show`.

    It restores the modules, both acting pipelines with their state, and the module mapping, on the
    CPU. Ray is not started, and no env is made.

    A checkpoint is made of pickles, so **restoring it runs its code**. Restore only one that you
    would trust as a program.

    Args:
        checkpoint: Its folder, what `algorithm.save()` returned, or a `Checkpoint` of Tune's. A
            trial's folder stands for its latest checkpoint.
        explore: False plays the likeliest action. By default it is the config's `explore`.

    Raises:
        FileNotFoundError: There is no such folder.
        ValueError: It is not a whole checkpoint of the new API stack.
        ImportError: It needs a class or a function that cannot be imported here.
    """
    if not isinstance(explore, bool | None):
        raise TypeError(f"Expected `explore` to be True, False or None, got {explore!r}.")
    folder = _folder_of(checkpoint)
    require_ray_for("policy")
    require("torch", "rllib")
    from epviz.rllib.playing import CheckpointPolicy
    from epviz.rllib.restoring import restore

    return CheckpointPolicy(restore(folder), explore)


def _folder_of(given: Any) -> Path:
    """It reads no file, so a wrong folder runs no code."""
    given = getattr(given, "checkpoint", given)
    given = getattr(given, "path", given)
    if not isinstance(given, str | os.PathLike):
        hint = " Save it first: algorithm.save_to_path(folder)." * hasattr(given, "save_to_path")
        raise TypeError(f"Expected the folder of a checkpoint, got {type(given).__name__}.{hint}")
    text = os.fspath(given).removeprefix("file://")
    if "://" in text:
        raise ValueError(f"Expected a local folder, got {text!r}. Download or mount it first.")
    path = Path(text).expanduser().absolute()
    if not (text and path.exists()):
        raise FileNotFoundError(f"There is no folder {text!r}.")
    folder = path if is_checkpoint(path) else _latest_in(path)
    if (folder / "policies").is_dir() and not (folder / MODULES).is_dir():
        raise ValueError(
            f"{_shown(folder)} is a checkpoint of RLlib's old API stack, which epviz cannot "
            "restore. Load it with RLlib's Policy.from_checkpoint, and give epviz a function that "
            "calls its compute_single_action."
        )
    if not (folder / MODULES).is_dir():
        raise ValueError(
            f"The checkpoint {_shown(folder)} has no {MODULES.as_posix()}, where the weights are. "
            "Copy the whole folder."
        )
    return folder


def _latest_in(path: Path) -> Path:
    """Of a trial, or of an experiment that has only one."""
    if (whole := next(filter(is_checkpoint, path.parents), None)) is not None:
        raise ValueError(
            f"{_shown(path)} is only a part of a checkpoint. Pass the whole: {_shown(whole)}."
        )
    if not path.is_dir():
        raise ValueError(f"Expected a checkpoint's folder, got the file {_shown(path)}.")
    for pattern in "*", "*/checkpoint_*":
        found = sorted(filter(is_checkpoint, path.glob(pattern)), key=_order)
        are_numbered = all(one.name.startswith("checkpoint_") for one in found)
        if len(found) == 1 or (are_numbered and len({one.parent for one in found}) == 1):
            return found[-1]
        if found:
            latest = {one.parent if are_numbered else one: one for one in found}
            names = [_shown(one.relative_to(path)) for one in latest.values()]
            raise ValueError(
                f"{_shown(path)} holds the checkpoints of {len(names):,} runs. Pass one of them: "
                f"{', '.join(names[:5])}{', …' * (len(names) > 5)}"
            )
    raise ValueError(
        f"{_shown(path)} is not an RLlib Algorithm checkpoint: it has no algorithm_state.pkl, "
        "and no folder in it has. Pass the folder that algorithm.save_to_path() or Tune wrote."
    )


def _order(path: Path) -> bytes:
    return natural_order(str(path))


def _shown(path: Path) -> str:
    return printable(str(path))
