"""Ordinary bugs, seeded into real RLlib runs, beside healthy runs. docs/zoo.md has the results."""
