from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithComposeFile(build_py):
    """Copy docker-compose.yml into the package, so that the source tree needs only one copy."""

    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_file("docker-compose.yml", str(Path(self.build_lib, "simplensq", "testing")))


setup(cmdclass={"build_py": BuildWithComposeFile})
