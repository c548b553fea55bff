import tomllib
from pathlib import Path


def test_all_that_users_install_has_a_lowest_version():
    """Without one, an installer settles a conflict by going back to a release that is years old."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    assert [name for names in (project["dependencies"], *extras) for name in names if ">=" not in name] == []
