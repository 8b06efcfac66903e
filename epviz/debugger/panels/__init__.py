"""The tabs under the timeline. A new one is a module with a `PANEL`, and a line here."""

from epviz.debugger.panels import (
    batch_panel,
    code_panel,
    diff_panel,
    findings_panel,
    input_panel,
    policy_panel,
    rewards_panel,
    step_panel,
    what_if_panel,
)

PANELS = (
    step_panel.PANEL,
    policy_panel.PANEL,
    input_panel.PANEL,
    batch_panel.PANEL,
    rewards_panel.PANEL,
    findings_panel.PANEL,
    diff_panel.PANEL,
    what_if_panel.PANEL,
    code_panel.PANEL,
)
