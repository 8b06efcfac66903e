"""How RLlib lays out episodes, their states and spaces. Nothing here needs Ray."""
