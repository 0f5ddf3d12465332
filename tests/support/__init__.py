"""Helpers that tests of several folders share. pyproject.toml puts `tests` on pytest's path."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
