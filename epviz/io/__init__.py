"""Files: `.epv`, captures, and RLlib's own formats. Reading needs no Ray and runs no code."""
