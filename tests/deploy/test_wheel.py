import zipfile

from hatchling.builders.wheel import WheelBuilder

from paceline.logs import PACKAGES
from tests.conftest import ROOT


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*"))
    assert held == {
        str(path.relative_to(ROOT))
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "paceline/launch/slurm/templates/job.sh.j2" in held
