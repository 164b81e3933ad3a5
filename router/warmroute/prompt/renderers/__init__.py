"""The ways in which a normalized chat becomes ids, one file for each."""
