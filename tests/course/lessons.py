"""Where the lessons are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
LESSONS = {int(path.name[:2]): path for path in sorted(ROOT.glob("tutorials/*.py"))}
