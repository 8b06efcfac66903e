"""A run as tables: of its episodes, its agents or its steps."""
