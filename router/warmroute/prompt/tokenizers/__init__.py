"""The file formats that hold a vocabulary."""
