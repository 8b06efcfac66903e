"""RLlib's offline Parquet and JSON: records -> steps -> runs of steps -> episodes."""
