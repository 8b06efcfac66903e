"""The records that captures write, and the episodes that are built from them.

A capture must cost training little, so it stores logs, and the engine runs when they are read.
`records` writes and reads them, `stretches` joins those of many files, `step_logs` has version 1.
"""

from epviz.io.formats.capture.settings import (
    MODEL_ACTIONS,
    NOTES,
    ByAgent,
    CaptureSettings,
    Mishap,
    note_settings,
    settings_of,
)

__all__ = [
    "MODEL_ACTIONS",
    "NOTES",
    "ByAgent",
    "CaptureSettings",
    "Mishap",
    "note_settings",
    "settings_of",
]
